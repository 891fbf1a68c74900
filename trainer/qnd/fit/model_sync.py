"""The model in one call of `fit`, which must be the same in every task and after a restart."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from qnd.adapter import keras_models, keras_seeds
from qnd.fit import checksums
from qnd.fit.resume import rng
from qnd.fit.step_runner import TracedStep
from qnd.fit.worker_group import SyncPoint, WorkerGroup, first_to_differ
from qnd.keras_model import building, metrics, state

_RNN_STATE, _REPLICA = "qnd/rnn_state/", "qnd/replica/"


class _UntrackedVariable:
    """A variable that the step uses and the model does not list, as `State` needs it."""

    def __init__(self, variable: Any) -> None:
        self.value, self.path, self.name = variable, variable.name, variable.name

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


class ModelSync:
    def __init__(
        self,
        model: Any,
        group: WorkerGroup,
        batch: Any,
        traced: TracedStep | None,
        *,
        needs_variables: bool,
    ) -> None:
        """A step that could not be `traced` builds the model itself, unless a save needs it now."""
        self.model, self._group = model, group
        self._loose: list[_UntrackedVariable] = []
        self._sampled: tuple[int, Callable[[], int]] = (-1, int)
        if traced:
            self._optimizers = traced.optimizers
            listed = [*self._state().variables.values(), *metrics.variables_of(model)]
            known = {id(each.value) for each in listed}
            if not building.is_standard(model):
                self._loose = [_UntrackedVariable(v) for v in traced.used if id(v) not in known]
            return
        held = keras.tree.flatten([x for name, x in vars(model).items() if name[0] != "_"])
        found = (x for x in (model.optimizer, *held) if isinstance(x, keras.optimizers.Optimizer))
        self._optimizers = list(dict.fromkeys(found))
        if needs_variables and not building.has_strategy(model):
            building.rehearse(model, batch)
        elif needs_variables and not model.run_eagerly:
            strategy = model.distribute_strategy
            step = tf.function(lambda each: strategy.run(model.train_step, (each,)))
            step.get_concrete_function(batch)

    def _state(self, *, with_generator: bool = True) -> state.ModelState:
        generator = keras_seeds.existing_seed_generator()
        more = [*self._loose, *([generator.state] if generator and with_generator else [])]
        return state.ModelState(self.model, self._optimizers, by_position=True, more=more)

    def _rnn_states(self) -> dict[str, Any]:
        """A model does not list these among its variables."""
        layers = (x for x in keras_models.layers_of(self.model) if getattr(x, "stateful", False))
        held = keras.tree.flatten([getattr(each, "states", None) for each in layers])
        variables = (each.value for each in held if isinstance(each, keras.Variable))
        return {f"{_RNN_STATE}{number}": each for number, each in enumerate(variables)}

    def _replicas_own(self) -> dict[str, Any]:
        """Under the script's strategy, each has moving statistics of its own."""
        if not building.has_strategy(self.model):
            return {}
        return {
            f"{_REPLICA}{number}/{at}": each
            for number, variable in enumerate(self.model.variables)
            if not variable.trainable
            for at, each in enumerate(getattr(variable.value, "values", ()))
        }

    def read(self) -> dict[str, Any]:
        others = self._rnn_states() | self._replicas_own()
        states = {name: state.on_host(each) for name, each in others.items()}
        return self._state().read() | states

    def variables(self) -> list[Any]:
        """All that a step can change, as TensorFlow's own."""
        listed = [*self._state().variables.values(), *metrics.variables_of(self.model)]
        return [*(each.value for each in listed), *self._rnn_states().values()]

    def has_nan(self) -> bool:
        return self._state().nan_variable() is not None

    def load(self, values: state.Values, *, with_generator: bool = True) -> None:
        # Code outside `fit` may have made the global generator there and not here, or the reverse.
        with_generator &= sum(name.startswith(state.MORE) for name in values) > len(self._loose)
        if with_generator:
            rng.keras_generator()
        self._state(with_generator=with_generator).adopt(values)
        for name, variable in (self._rnn_states() | self._replicas_own()).items():
            if name in values:
                variable.assign(values[name])

    def bookmark(self) -> Callable[[], None]:
        """A function that undoes a validation: its metrics, its noise and an RNN's states."""
        weights = self._state().weights.values()
        variables = [
            each.value
            for each in weights
            if not each.trainable or isinstance(each, _UntrackedVariable)
        ]
        variables += [each.value for each in metrics.variables_of(self.model)]
        variables += self._rnn_states().values()
        values = [each.read_value() for each in variables]

        def go_back() -> None:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

        return go_back

    def follow_leader(self) -> None:
        """After callbacks, which may have looked at the clock: the leader's decision holds."""
        if self._group.size > 1:
            found = checksums.of_each(self._state().variables.values())
            self._follow(SyncPoint.EPOCH, checksums.of_value(found))

    def follow_leaders_pace(self) -> None:
        """The same, cheaply enough for each batch, by a sample of each variable."""
        if self._sampled[0] != (count := sum(len(each.variables) for each in self._optimizers)):
            variables = [each.value for each in self._state().variables.values()]
            self._sampled = count, checksums.sampling(variables)
        self._follow(SyncPoint.STEPPED, self._sampled[1]())

    def _follow(self, point: SyncPoint, checksum: int) -> None:
        group = self._group
        stops, sums = group.all_gather(point, self.model.stop_training, checksum)
        self.model.stop_training = bool(stops[0])
        if first_to_differ(sums) is not None and (values := group.tell(self.read)):
            self.load(values)
