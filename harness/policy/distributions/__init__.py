"""The distribution over a policy's actions, in the three forms that are computed.

A row of logits holds each discrete branch's logits, then the continuous actions' means, then their
log standard deviations. A row of actions holds the index chosen in each branch, then the continuous
actions. All these parts are independent. `ActionCodec` gives their sizes.

`numpy_form` acts in the runners, `torch_form` is differentiated by the learner, and `onnx_form`
goes into exported models. Tests hold the three equal.
"""
