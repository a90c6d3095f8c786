"""Runs the curriculum. Each step's batch depends only on its number, so a resumed run repeats an unbroken one."""

import time
from collections import defaultdict
from pathlib import Path
from random import Random
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

from training.batches import IGNORED, Batch, Lesson, draw_batch
from training.layers import Mixture
from training.model import Model
from training.schedule import LESSONS, learning_rate_fraction

SAVE_EVERY_STEPS = 100
DRAFT_WEIGHT = 0.3
BALANCE_WEIGHT = 0.003


def train(state_file: Path) -> Model:
    """Start from `state_file` if it exists, and keep it up to date."""
    torch.manual_seed(0)
    model = Model()
    optimizers = make_optimizers(model)
    first_step, seconds = _resume(state_file, model, optimizers) if state_file.exists() else (0, 0.0)
    started = time.process_time() - seconds
    errors: dict[Lesson, list[list[float]]] = defaultdict(list)
    for step in range(first_step, len(LESSONS)):
        lesson = LESSONS[step]
        batch = draw_batch(Random(f"training {step}"), lesson)
        errors[lesson].append(learn(model, optimizers, batch, rate_fraction=learning_rate_fraction(step)))
        if (done := step + 1) % SAVE_EVERY_STEPS == 0 or done == len(LESSONS):
            seconds = time.process_time() - started
            _save(state_file, model, optimizers, step=done, seconds=seconds)
            print(f"step {done}/{len(LESSONS)}, {seconds:.0f} CPU-s, wrong tokens: {_summary(errors)}", flush=True)
            errors.clear()
    return model


def make_optimizers(model: Model) -> list[torch.optim.Optimizer]:
    """Muon learns in fewer steps, but on the routed experts it would cost as much as the rest of a step."""
    matrices: list[Tensor] = []
    tables: list[Tensor] = []
    experts = []
    vectors = []
    for name, weight in model.named_parameters():
        if "embed_tokens" in name or "conv1d" in name or weight.ndim == 1:
            vectors.append(weight)
        elif ".experts." in name:
            experts.append(weight)
        else:
            (tables if "lm_head" in name or len(weight) < weight.shape[1] // 2 else matrices).append(weight)
    groups = [{"params": vectors, "lr": 1e-2, "weight_decay": 0}, {"params": tables + experts, "lr": 1.5e-3}]
    optimizers = [
        torch.optim.Muon(matrices, lr=1e-2, momentum=0.9, weight_decay=0.03),
        torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.1, fused=True),
    ]
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["peak_lr"] = group["lr"]
    return optimizers


def learn(model: Model, optimizers: list[torch.optim.Optimizer], batch: Batch, *, rate_fraction: float) -> list[float]:
    """Take one step. Return the fraction of wrong tokens from the model, then from each draft."""
    drafts = len(batch.targets) - 1
    with torch.autocast("cpu", dtype=torch.bfloat16):
        logits = model(batch.tokens, batch.places, drafts=drafts).float()
    own_loss, *draft_losses = map(_cross_entropy, logits, batch.targets)
    mixtures = [module for module in (model if drafts else model.model).modules() if isinstance(module, Mixture)]
    imbalance = sum(mixture.imbalance for mixture in mixtures)
    model.zero_grad()
    (own_loss + DRAFT_WEIGHT * sum(draft_losses) / max(drafts, 1) + BALANCE_WEIGHT * imbalance).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate_fraction
        optimizer.step()
    learnt = batch.targets != IGNORED
    return (((logits.max(-1).indices != batch.targets) & learnt).sum((1, 2)) / learnt.sum((1, 2)).clamp(min=1)).tolist()


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    total = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    return total / (targets != IGNORED).sum().clamp(min=1)


def _summary(errors: dict[Lesson, list[list[float]]]) -> str:
    return "; ".join(
        f"{lesson.tokens}-token sequences " + " ".join(f"{fmean(depth):.2%}" for depth in zip(*steps, strict=True))
        for lesson, steps in errors.items()
    )


def _save(file: Path, model: Model, optimizers: list[torch.optim.Optimizer], *, step: int, seconds: float) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    states = [part.state_dict() for part in (model, *optimizers)]
    torch.save({"step": step, "seconds": seconds, "states": states}, partial := file.with_suffix(".partial"))
    partial.replace(file)


def _resume(file: Path, model: Model, optimizers: list[torch.optim.Optimizer]) -> tuple[int, float]:
    saved = torch.load(file)
    for part, state in zip((model, *optimizers), saved["states"], strict=True):
        part.load_state_dict(state)
    print(f"Resuming after step {saved['step']}; delete {file} to start afresh.", flush=True)
    return saved["step"], saved["seconds"]
