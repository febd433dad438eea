import torch

from pyhf_neural.learning.training import across_cores, isolated, mlp, seeded, train


def state():
    return torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()


@isolated()
def trained():
    with seeded(3):
        network = mlp(2, 4, 1)
    train(network, lambda: network(torch.ones(1, 2)).square().sum(), steps=10, rate=0.1, label="A network")
    return network(torch.ones(1, 2))


def test_the_users_settings_neither_enter_nor_change():
    expected, before = trained(), state()
    try:
        torch.set_default_dtype(torch.float64)
        torch.set_num_threads(3)
        random = torch.get_rng_state()
        with torch.inference_mode(), torch.autocast("cpu"):
            found = trained()
        assert found.dtype == torch.float32
        assert torch.equal(found, expected)
        assert across_cores(lambda _: state(), range(4)) == [(torch.float32, 1, False)] * 4
        assert state() == (torch.float64, 3, True)
        assert torch.equal(random, torch.get_rng_state())
    finally:
        torch.set_default_dtype(before[0])
        torch.set_num_threads(before[1])
