"""Keep the pictures that a host gives in place of the real ones out of the shards.

`repeats` notices a picture that several URLs gave, and `search` starts an `inquiry`, whose answers `evidence` weighs.
From then on `known` turns the picture down. If it has a stamp that changes, `look_alikes` tells it from real ones.

    suspect     a picture that several URLs gave; a rival is another such at the same host
    own         the real picture of a URL
    copy        one reply that shows a stand-in
    stamp       a part of a stand-in that changes, such as a clock; each form that the picture then takes is a state
    mark        a part of a picture that stays the same for its URL, and that the pictures compared with it lack
"""
