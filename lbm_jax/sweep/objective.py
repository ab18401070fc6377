"""Scores a trial's saved policy through `Policy.infer`, so that no setting of training changes what is measured."""

import statistics
from collections.abc import Mapping

import numpy as np

from lbm_jax.data.sources.source import Source, open_source
from lbm_jax.errors import LbmError
from lbm_jax.evaluation.cases import misfit, simulated
from lbm_jax.evaluation.closed_loop import Effort, play
from lbm_jax.evaluation.log import Protocol
from lbm_jax.evaluation.offline.observations import Replay
from lbm_jax.io.storage import Location
from lbm_jax.policy.bundle import load_bundle
from lbm_jax.policy.manifest import Code
from lbm_jax.policy.policy import Parts, Policy
from lbm_jax.robot.codec import Codec
from lbm_jax.sim.tasks import TASKS
from lbm_jax.sweep.plan import Plan
from lbm_jax.sweep.spec import Objective
from lbm_jax.sweep.stage import Stage

_EVALUATION_SEEDS = 10_000  # Added to a run's seed. The scenes of `lbm eval`'s usual seeds stay unseen.


def open_targets(plan: Plan, stage: Stage, opened: Mapping[str, Source]) -> list[Source]:
    """Returns the sources that a stage is scored on, checked against its measure. `opened` has the mixture's."""
    robot = plan.robot(stage)
    targets = [open_source(robot, plan.request.access)] if robot else [opened[name] for name in stage.objective.sources]
    for source in targets:
        if stage.objective.measure == "action_error":
            if not source.frame_count("held_out"):
                raise LbmError(f"{stage.where}: '{source.name}' holds out no episode. Raise held_out in {source.path}.")
        elif not source.recording or source.recording.task not in TASKS:
            problem = f"'{source.name}' is not from `lbm record` and a built-in task"
            raise LbmError(f"{stage.where}: {problem}. Use the measure action_error.")
        elif key := misfit(source.embodiment.model_dump(), source.recording.embodiment):
            raise LbmError(f"{stage.where}: the {key} of '{source.name}' is not its stand-in's. Use action_error.")
    return targets


def score(
    run: Location, objective: Objective, targets: list[Source], seed: int, parts: Parts, code: Code = ()
) -> float:
    """Returns a run's mean score over the targets. Runs with one `seed` get the same frames or scenes, and noise."""
    bundle = load_bundle(str(run), code)
    seed = seed + _EVALUATION_SEEDS
    policy = Policy(bundle, parts=parts, any_robot=True)
    values = []
    for source in targets:
        if source.recording and objective.measure == "success":
            case = source.embodiment.name, source.recording.embodiment, source.recording.task
            protocol = Protocol(seed=seed)
            played = play(policy, simulated(case, protocol), protocol, Effort(objective.episodes, workers=1))
            values.append(statistics.fmean(rollout.succeeded for rollout in played.rollouts))
        else:
            replay = Replay(policy.accepting_any_state(), source, seed)
            values.append(_action_error(replay, bundle.codec, objective.samples, seed))
    return statistics.fmean(values)


def _action_error(replay: Replay, codec: Codec, samples: int, seed: int) -> float:
    """Returns the mean absolute error of the normalised actions, on held-out frames drawn as in training."""
    source = replay.source
    name = replay.source.embodiment.name
    errors = []
    steps, width = codec.statistics[name].action.centre.shape
    for frame in source.draw("held_out", samples, np.random.default_rng(seed)).tolist():
        state, actions, recorded = source.chunks(np.array([frame]), steps)
        predicted = replay.predict(frame, replay.observe(frame))[None]
        difference = codec.encode_actions(name, predicted, state) - codec.encode_actions(name, actions, state)
        errors.append(np.abs(difference[0, :steps, :width][recorded[0]]).mean())
    return float(np.mean(errors))
