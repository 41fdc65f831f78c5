"""`sync_batchnorm=True` for networks whose batch-norm layers also apply an activation, as timm's do."""

from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.strategies import Strategy
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from anchordet.system.errors import UserError


class TimmSyncBatchNorm(TorchSyncBatchNorm):
    """Lightning's plugin drops the activation of a `BatchNormAct2d`, both in `apply` and in `revert`."""

    def apply(self, model: nn.Module) -> nn.Module:
        from timm.layers import convert_sync_batchnorm

        self.original_layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, _BatchNorm)}
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        for name, original in self.original_layers.items():
            synchronised = model.get_submodule(name)
            # Moving a module to a device replaces its buffers, so the original's are stale.
            for key in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked", "training"):
                setattr(original, key, getattr(synchronised, key))
            model.set_submodule(name, original)
        return model


def replace_sync_batchnorm_plugin(strategy: Strategy) -> None:
    """Replace the plugin that `Trainer(sync_batchnorm=True)` creates. Lightning has no public accessor for it."""
    if type(getattr(strategy, "_layer_sync", None)) is TorchSyncBatchNorm:
        if strategy.root_device.type == "cpu":
            raise UserError("sync_batchnorm=true needs GPUs: PyTorch does not synchronise batch norm between CPUs.")
        strategy._layer_sync = TimmSyncBatchNorm()  # type: ignore[attr-defined]
