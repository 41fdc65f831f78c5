import torch

from anchordet.training.muon import Muon
from tests.mock_gpu import mock_gpus


def test_batched_muon_equals_muon_on_each_matrix():
    def train_weights(device):
        torch.manual_seed(0)
        shapes = [(8, 4, 3, 3), (40, 6, 1, 1), (5, 7), (16, 16, 2, 2)]
        tensors = [torch.randn(shape) for shape in shapes]
        tensors[0] = tensors[0].to(memory_format=torch.channels_last)
        parameters = [tensor.to(device).requires_grad_() for tensor in tensors]
        groups = [{"params": parameters[:1], "lr": 0.1}, {"params": parameters[1:], "lr": 0.3}]
        optimiser = Muon([group | {"hidden": True} for group in groups])
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = torch.randn(parameter.shape).to(device)
            optimiser.step()
        return [parameter.detach().cpu() for parameter in parameters], optimiser.matrix_batch

    expected, _ = train_weights("cpu")
    with mock_gpus():
        actual, matrix_batch = train_weights("cuda")
    assert matrix_batch.shape == (4, 16, 64)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
