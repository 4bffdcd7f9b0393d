"""The reference: plain PyTorch in one process, with one large batch per update. Nothing here comes from disttrain."""

import math
from dataclasses import dataclass

import torch


@dataclass
class Update:
    # NaN for a window without targets, which is skipped.
    loss: float
    terms: dict
    grad_norm: float
    # Before clipping; absent where plain PyTorch has none.
    gradients: dict
    rates: list
    # After the step.
    weights: dict


def plain_updates(parameters, optimizers, loss_of, windows, max_grad_norm=None, norm_type=2.0, max_grad_value=None,
                  before_clipping=lambda: None):  # fmt: skip
    """Make an update from each window, and yield it. `parameters` go by name, and `loss_of(window)` may give terms."""
    for window in windows:
        for parameter in parameters.values():
            parameter.grad = None
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss, terms = _total_and_terms(loss_of(window))
        rates = [group["lr"] for optimizer in optimizers for group in optimizer.param_groups]
        gradients, norm = {}, 0.0
        if not loss.isnan():
            loss.backward()
            before_clipping()
            trained = {name: p for name, p in parameters.items() if p.grad is not None}
            gradients = {name: p.grad.to_dense().clone() for name, p in trained.items()}
            flat = torch.cat([gradient.flatten() for gradient in gradients.values()])
            norm = torch.linalg.vector_norm(flat, float(norm_type)).item()
            for parameter in trained.values():
                if max_grad_norm:
                    parameter.grad = parameter.grad * min(1.0, max_grad_norm / (norm + 1e-6))
                if max_grad_value:
                    parameter.grad = parameter.grad.to_dense().clamp(-max_grad_value, max_grad_value)
            for optimizer in optimizers:
                optimizer.step()
        rates = [math.nan if rate is None else rate for rate in rates]
        yield Update(loss.item(), terms, norm, gradients, rates, copies_of(parameters))


def copies_of(parameters):
    return {name: parameter.detach().clone() for name, parameter in parameters.items()}


def named_parameters(model, loss_fn=None):
    named = dict(model.named_parameters())
    if isinstance(loss_fn, torch.nn.Module):
        named |= dict(loss_fn.named_parameters("loss_fn"))
    return named


def _total_and_terms(result):
    """A term without items is NaN, and is left out."""
    if not isinstance(result, dict):
        return result, {}
    terms = {
        name: term for name, term in result.items() if name != "loss" and not math.isnan(torch.as_tensor(term).item())
    }
    total = result["loss"] if "loss" in result else sum(terms.values()) if terms else torch.tensor(math.nan)
    return total, {name: torch.as_tensor(term).item() for name, term in terms.items()}
