"""What a run would draw from a mixture."""

from typing import Any

from lbm_jax.data.mixture import Mixture


def preview(mixture: Mixture, steps: int, batch_size: int) -> dict[str, Any]:
    """A source's `probability` is its mean over the run."""
    sources = {
        source.name: {
            "embodiment": source.embodiment.name,
            "checked": source.spec.checked,
            "probability": mean,
            "schedule": dict(zip(mixture.phase_starts, phases, strict=True)),
            "episodes": source.episode_count("training"),
            "frames": source.frame_count("training"),
            "held_out_frames": source.frame_count("held_out"),
            "filtered_frames": source.selection.filtered_frames,
            "epochs": mean * steps * batch_size / source.frame_count("training"),
        }
        for source, mean, phases in zip(
            mixture.sources, mixture.mean_probabilities(steps).tolist(), mixture.phases.T.tolist(), strict=True
        )
    }
    return {"steps": steps, "batch_size": batch_size, "sources": sources, "dropped": list(mixture.dropped)}
