"""Graphs of autograd: one that the job still needs is no mistake, and one that it has left behind is."""

import pytest
import torch
from advised import changes, layers, nested
from jobs import MIB, run, why
from torch import nn


def adversaries():
    """The generator's graph outlives the first backward pass, and the second goes through it."""
    generator, critic = layers(256, 4), layers(256, 1)
    optimizers = [torch.optim.SGD(model.parameters()) for model in (generator, critic)]
    try:
        for samples in 4, 4, 64:
            made = generator(torch.empty(samples, 512, 256, device="cuda"))
            critic(made.detach()).sum().backward()
            critic(made).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    except torch.OutOfMemoryError:
        return why()


def test_a_graph_that_a_later_backward_pass_uses_is_no_mistake():
    found = changes(run(adversaries, "default", 1024, has_values=False, MOONPOOL_OUT="none"))
    assert found[0] == "shorter_batch" and not {"no_grad", "leak"} & set(found)


def attack():
    model, x = layers(256).eval(), torch.empty(64, 512, 256, device="cuda", requires_grad=True)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        torch.autograd.grad(model(x).sum(), x)
    return why() | {"message": str(caught.value)}


def test_a_job_that_wants_the_gradient_of_its_input_needs_its_graph():
    answer = run(attack, "default", 1024, has_values=False, MOONPOOL_OUT="none")
    assert "no_grad" not in changes(answer) and "no_grad" not in answer["message"]


def test_a_job_that_does_not_train_is_not_told_to_train_in_mixed_precision():
    assert "mixed_precision" not in changes(run(attack, "default", 1024, has_values=False, MOONPOOL_OUT="none"))


def grow(step, model_count):
    models = [nested() for _ in range(model_count)]
    optimizer = torch.optim.SGD(nn.ModuleList(models).parameters())
    with pytest.raises(torch.OutOfMemoryError):
        for rows in 1 << 14, 1 << 14, 1 << 16:
            step(torch.empty(rows, 256, device="cuda"), *models)
            optimizer.step()
            optimizer.zero_grad()
    return why()


def two_losses():
    def step(x, model):
        y = model(x)
        y.mean().backward(retain_graph=True)
        y.square().mean().backward()

    return grow(step, 1)


def two_models():
    def step(x, first, second):
        first(x).sum().backward()
        second(x).sum().backward()

    return grow(step, 2)


def test_a_graph_that_two_losses_share_is_no_mistake():
    found = changes(run(two_losses, "default", 900, has_values=False, MOONPOOL_OUT="none"))
    assert found and not {"old_outputs", "retained_graph"} & set(found)


def test_checkpointing_names_the_layers_of_each_model_that_its_figure_counts():
    answer = run(two_models, "default", 900, has_values=False, MOONPOOL_OUT="none")
    assert " ".join(answer["advice"]).count("each Sequential within the Sequential at") == 2, answer["advice"]


def validate(detaches):
    """The sum of the losses is still there in the next epoch, whose batch is larger."""
    model = nested()
    optimizer = torch.optim.SGD(model.parameters())
    try:
        for rows in 1 << 12, 1 << 12, 1 << 15:
            model.train()(torch.empty(rows, 256, device="cuda")).sum().backward()
            optimizer.step()
            total = 0
            with torch.set_grad_enabled(not detaches):
                for _ in range(8):
                    total += model.eval()(torch.empty(1 << 12, 256, device="cuda")).sum()
    except torch.OutOfMemoryError:
        return why()


def test_the_graphs_of_a_validation_are_found_when_training_runs_out_beside_them():
    answer = run(validate, "default", 900, {"detaches": False}, has_values=False, MOONPOOL_OUT="none")
    assert changes(answer)[0] == "no_grad", answer["advice"]
    assert run(validate, "default", 900, {"detaches": True}, has_values=False, MOONPOOL_OUT="none") is None


def second_derivative():
    model, x = nested(), torch.empty(1 << 14, 256, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters())
    [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    loss, free_bytes = slope.square().sum(), torch.cuda.mem_get_info()[0]
    table = torch.empty(free_bytes - 4 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward()
    return optimizer and table.numel() and why()


def test_the_graph_of_a_second_derivative_is_neither_a_mistake_nor_gradients():
    found = changes(run(second_derivative, "default", 1100, has_values=False, MOONPOOL_OUT="none"))
    assert not {"retained_graph", "old_outputs", "sharding"} & set(found)
