"""A callback for tests of training in several processes."""

import torch
from lightning.pytorch import Callback

CHECK_SYNCHRONISATION = "+callbacks.check._target_=tests.training.weight_check.SynchronisationCheck"


class SynchronisationCheck(Callback):
    """Fails unless two processes get different batches, and still end with equal weights that have changed."""

    def on_train_start(self, trainer, module):
        self.initial_weights = torch.cat([weight.detach().flatten() for weight in module.parameters()])

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if not trainer.global_step:
            first, second = module.all_gather(torch.tensor(batch.indices, device=module.device))
            assert not torch.equal(first, second)

    def on_train_end(self, trainer, module):
        first, second = module.all_gather(torch.cat([weight.detach().flatten() for weight in module.parameters()]))
        assert torch.equal(first, second)
        assert not torch.equal(first, self.initial_weights)
