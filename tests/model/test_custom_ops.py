"""Custom ops that name each other are made again in a worker."""

import torch

import benchmark_lib as bl


@torch.library.custom_op("mutual::scale", mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor:
    return scale_gradient(x)


@torch.library.custom_op("mutual::scale_gradient", mutates_args=())
def scale_gradient(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


scale.register_autograd(lambda context, gradient: scale_gradient(gradient))
scale_gradient.register_autograd(lambda context, gradient: scale(gradient))


def test_each_may_be_the_others_kernel_and_gradient():
    def gradient_is_three(x):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            assert torch.autograd.grad(scale(x), x)[0] == 3

    assert bl.measure_speed(gradient_is_three, torch.ones(1), device="cpu", steps=1, warmup=0).status == "ok"
