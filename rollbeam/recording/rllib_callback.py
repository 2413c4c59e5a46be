"""The hooks that RLlib calls. It makes one instance for the algorithm and one for each runner."""

import atexit
import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from rollbeam.errors import RollbeamError
from rollbeam.recording.rllib_runner import RunnerRecorder, RunnerSettings, check_config

# A stuck runner must not stall training. Its failure, if it has one, is still there at the next check.
_CHECK_SECONDS = 60


class RecorderHooks:
    """The half of the callback class that needs no Ray."""

    settings: ClassVar[RunnerSettings]
    _recorder: RunnerRecorder | None = None

    def on_environment_created(self, *, env_runner: Any, **_: Any) -> None:
        # The local runner plays evaluation episodes too, when there are no runners for that.
        may_evaluate = env_runner.config.in_evaluation or not env_runner.worker_index
        if not (may_evaluate if self.settings.evaluation else not env_runner.config.in_evaluation):
            return
        if self._recorder is None:
            self._recorder = RunnerRecorder(self.settings, env_runner)
            _recorders(env_runner).append(self._recorder)
        self._recorder.attach()

    def on_episode_start(self, *, episode: Any, env_index: int, **_: Any) -> None:
        if self._recorder is not None:
            self._recorder.episode_started(episode, env_index)

    def on_episode_step(self, *, episode: Any, env_index: int, **_: Any) -> None:
        if self._recorder is not None:
            self._recorder.episode_stepped(episode, env_index)

    def on_sample_end(self, **_: Any) -> None:
        if self._recorder is not None:
            self._recorder.write()

    def on_algorithm_init(self, *, algorithm: Any, **_: Any) -> None:
        try:
            check_config(algorithm.config)
            _ask(_groups(algorithm), _failure, _CHECK_SECONDS)
        except RollbeamError:
            algorithm.cleanup()  # The caller never gets the algorithm, so cannot stop its actors.
            raise
        _close_on_stop(algorithm)
        if algorithm.eval_env_runner_group is None and algorithm.env_runner is not None:
            _mark_local_evaluation(algorithm)

    def on_train_result(self, *, algorithm: Any, **_: Any) -> None:
        _ask(_groups(algorithm), _failure, _CHECK_SECONDS)

    def on_evaluate_end(self, *, algorithm: Any, **_: Any) -> None:
        # Not the training runners: another thread may be using them.
        _ask([algorithm.eval_env_runner_group], _failure, _CHECK_SECONDS)


def _recorders(runner: Any) -> list[RunnerRecorder]:
    recorders: list[RunnerRecorder] = vars(runner).setdefault("_rollbeam_recorders", [])
    return recorders


def _failure(runner: Any) -> RollbeamError | None:
    return next((recorder.failure for recorder in _recorders(runner) if recorder.failure), None)


def _close(runner: Any) -> RollbeamError | None:
    for recorder in _recorders(runner):
        try:
            recorder.close()
        except Exception:
            if recorder.failure is None:  # Otherwise it is raised once every other writer has closed.
                raise
    return _failure(runner)


def _groups(algorithm: Any) -> list[Any]:
    return [algorithm.env_runner_group, algorithm.eval_env_runner_group]


def _ask(groups: list[Any], question: Callable[[Any], RollbeamError | None], seconds: float | None) -> None:
    """Run `question` in every runner, and raise the first failure among the answers."""
    answers = [
        answer
        for group in groups
        if group is not None
        for answer in group.foreach_env_runner(question, timeout_seconds=seconds)
    ]
    for failure in filter(None, answers):
        raise failure


def _close_on_stop(algorithm: Any) -> None:
    """RLlib has no hook for stopping, only logs what closing an environment raises, and kills its actors."""
    cleanup = algorithm.cleanup
    at_exit = functools.partial(_close_unstopped, weakref.ref(algorithm))

    def close_then_cleanup() -> None:
        atexit.unregister(at_exit)
        try:
            _ask(_groups(algorithm), _close, None)
        finally:
            cleanup()

    algorithm.cleanup = close_then_cleanup
    atexit.register(at_exit)  # Later than Ray's own handler, so it runs while the actors are alive.


def _close_unstopped(reference: Callable[[], Any]) -> None:
    import ray

    if (algorithm := reference()) is not None and ray.is_initialized():
        _ask(_groups(algorithm), _close, None)


def _mark_local_evaluation(algorithm: Any) -> None:
    """Wraps the method, because the hook for the end of an evaluation is skipped when it raises."""
    evaluate, recorders = algorithm.evaluate, _recorders(algorithm.env_runner)

    @functools.wraps(evaluate)
    def marked(*arguments: Any, **options: Any) -> Any:
        for recorder in recorders:
            recorder.evaluating = True
        try:
            return evaluate(*arguments, **options)
        finally:
            for recorder in recorders:
                recorder.evaluating = False

    algorithm.evaluate = marked
