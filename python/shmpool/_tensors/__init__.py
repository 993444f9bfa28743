"""All that sharing needs of torch. The layers below this one do not import it."""

# Before any module of this package is half imported, since torch's entry point imports them.
import torch

# Before torch 2.12, a storage cannot be given other memory while its tensors stay as they are.
MOVES_IN_PLACE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
