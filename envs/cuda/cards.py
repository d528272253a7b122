"""Says why a GPU cannot be used, and what to do about it."""

import sys

import torch

_OLDER_BUILD = "torch's CUDA 12.6 build, as pytorch.org describes"


def problem_for_torch(index: int = 0) -> str | None:
    """Return the cause and the remedy, if torch cannot compute on the GPU that has this number."""
    if not torch.cuda.is_available():
        if sys.platform == "darwin":
            cause = "Apple's GPU is not used."
        elif torch.backends.cuda.is_built():
            cause = (
                "Check NVIDIA's driver and CUDA_VISIBLE_DEVICES. CUDA 13 needs driver 580 or "
                f"newer. For an older one, install {_OLDER_BUILD}."
            )
        else:
            cause = (
                "This build of torch has no CUDA: install one that has, as pytorch.org describes."
            )
        return f"torch finds no GPU on this machine. {cause}"
    if index >= (count := torch.cuda.device_count()):
        return f"There is no GPU {index}. torch finds {count}, which are numbered from 0."
    major, minor = torch.cuda.get_device_capability(index)
    # The names are such as sm_75, sm_90a and compute_120. A build for AMD's cards has others.
    built = [name.partition("_")[2].rstrip("af") for name in torch.cuda.get_arch_list()]
    if 10 * major + minor < min((int(each) for each in built if each.isdecimal()), default=0):
        card = torch.cuda.get_device_name(index)
        return f"The {card} is too old for this build of torch. Install {_OLDER_BUILD}."
    return None
