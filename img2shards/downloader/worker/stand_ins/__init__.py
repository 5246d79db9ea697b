"""Keep the pictures that a host gives in place of the real ones out of the shards.

`repeats` notices a picture that several URLs gave, and `search` starts an `inquiry`, whose answers `evidence` weighs.
From then on `known` turns the picture down. If it has a stamp that changes, `look_alikes` tells it from real ones.
"""
