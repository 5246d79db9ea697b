"""A step that names each image's ImageNet class with ResNet-18. It needs `pip install timm`.

img2shards annotate FOLDER --step examples.imagenet_step:Classify
img2shards query FOLDER "SELECT imagenet_class, count(*) FROM samples WHERE confidence > 0.5 GROUP BY 1"
"""

import timm
import torch


class Classify:
    """A class is made once in each process, so the model is loaded once."""

    def __init__(self):
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        if self.device == "cpu":
            torch.set_num_threads(1)  # There is a process for each core already.
        self.model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(self.device)
        self.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(self.model))
        self.names = timm.data.ImageNetInfo()

    @torch.inference_mode()
    def __call__(self, samples):
        images = torch.stack([self.transform(sample["image"]) for sample in samples])
        confidence, classes = self.model(images.to(self.device)).softmax(dim=1).max(dim=1)
        return {
            "imagenet_class": [self.names.index_to_description(index) for index in classes.tolist()],
            "confidence": confidence,
        }
