"""The distribution over a policy's actions, for acting, for losses and for exported models.

A row of logits holds each discrete branch's logits, then the continuous actions' means, then their
log standard deviations. A row of actions holds the index chosen in each branch, then the continuous
actions. All these parts are independent. `ActionCodec` gives their sizes.

`sampling` draws actions, `torch_form` has their probabilities, and `onnx_form` draws them in
exported models. Tests hold the three to one distribution.
"""
