"""What the benchmarks of post-training share: our step, and TRL's."""

from pathlib import Path
from typing import Any


def planned_stepper(config: Any, unused: Path) -> tuple[Any, Any, Any]:
    """The resolved config, its plan, and the stepper of `lm train`, whose mesh is then set."""
    import jax

    from lm.config import build
    from lm.experiment.assembly import options_for
    from lm.experiment.run import read_data, resolve
    from lm.saved.directory import RunDirectory
    from lm.training.loop import batch_shapes
    from lm.training.sharding import make_mesh
    from lm.training.step import Stepper

    plan: Any
    config, plan = resolve(*read_data(config), RunDirectory(unused))
    options = options_for(config, 1000)
    mesh = make_mesh(options.mesh, config.train.batch_size, 1)
    parts = build(config.optimizer, steps=1000), options, mesh
    stepper = Stepper(plan.task, *parts, batch_shapes(plan.batches), plan.trainable)
    jax.set_mesh(mesh)
    return config, plan, stepper


def trl_settings() -> dict[str, Any]:
    """Float32 on the CPU, with no layer computed again, which is TRL's quickest."""
    return {
        "model_init_kwargs": {"dtype": "float32"},
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
        "report_to": [],
    }


def trl_step(trainer: Any, batch: Any) -> Any:
    """The loss, after clipping and an update."""
    import torch

    loss = trainer.training_step(trainer.model, batch, None)
    torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
    trainer.optimizer.step()
    trainer.optimizer.zero_grad()
    return loss
