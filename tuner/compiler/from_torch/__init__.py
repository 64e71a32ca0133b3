"""The back end for `torch.compile`. Only `report` may be imported without PyTorch."""
