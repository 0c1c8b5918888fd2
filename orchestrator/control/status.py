"""What the controller knows, as the control API's message."""

import itertools

from orchestrator.backends.base import ObservedState
from orchestrator.control.api import control_pb2 as messages
from orchestrator.control.loop import Controller
from orchestrator.control.overrides import Pin
from orchestrator.control.slis import skew
from orchestrator.pools import PoolKey
from orchestrator.usage.record import ANYONE

_DECISIONS_SHOWN, _CLIENTS_SHOWN = 10, 5


def status_of(controller: Controller) -> messages.Status:
    problems = [controller.failure] if controller.failure else []
    if not (observed := controller.observed):
        return messages.Status(problems=problems)
    spec, history = observed.spec, controller.recorder.history
    tokens = controller.usage_collector.tenants.recent_tokens(controller.clock.time())
    changes = [
        (change.time_s, change.reason) for change in itertools.islice(reversed(history.changes), _DECISIONS_SHOWN)
    ]
    newest_first = [*itertools.islice(reversed(history.alerts), _DECISIONS_SHOWN), *changes]
    latest = sorted(newest_first, key=lambda event: -event[0])[:_DECISIONS_SHOWN][::-1]
    return messages.Status(
        time_s=controller.clock.time(),
        mode="advisory" if spec.advisory else "paused" if controller.overrides.is_paused else "automatic",
        gpus=sum(workers.running * spec.pool(key).gpus for key, workers in controller.workers().items()),
        gpu_budget=spec.gpu_budget,
        models={name: _model(controller, observed, name) for name in controller.observation.models},
        decisions=[messages.Decision(time_s=time_s, text=text) for time_s, text in latest],
        problems=[*problems, *observed.problems.values()],
        heaviest_clients=[
            messages.ClientLoad(client=client, tokens=count, share=count / tokens.total())
            for client, count in tokens.most_common(_CLIENTS_SHOWN)
            if client != ANYONE
        ],
    )


def _model(controller: Controller, observed: ObservedState, name: str) -> messages.ModelStatus:
    spec, rollout = observed.spec, next((r for r in controller.overrides.rollouts if r.variant == name), None)
    model, seen = spec.models[name], controller.observation.models[name]
    pins = {key: pin for pin in controller.overrides.pins for key in pin.pool_keys()}
    pools = {}
    for role, pool in seen.pools.items():
        key, workers = PoolKey(name, role), pool.workers
        told = controller.advice[key].forecast
        pools[role.value] = messages.PoolStatus(
            desired=controller.decision[key].desired,
            advised=controller.advice[key].desired,
            **vars(workers),
            min=spec.pool(key).min,
            max=spec.pool(key).max,
            gpus_per_worker=spec.pool(key).gpus,
            waiting=pool.backlog,
            role_changes=controller.role_changes[key] if model.role_change else None,
            skew=skew(seen, role),
            reason=controller.decision[key].reason,
            detail=controller.decision[key].detail,
            pin=_pin(pins[key]) if key in pins else None,
            load=told.load if told else None,
            load_foretold=controller.recorder.history.forecast_for(key, controller.clock.time()) if told else None,
            load_ahead=told.expected if told else None,
            startup_s=told.ahead_s if told else None,
            period_s=told.period_s if told else None,
        )
    return messages.ModelStatus(
        engine=model.engine.kind,
        ttft_target_s=model.targets.ttft,
        itl_target_s=model.targets.itl,
        attainment_target=model.targets.attainment,
        revisions=len(observed.fleet[name].namespaces),
        versions=observed.fleet[name].versions,
        public_name=spec.public_name(name),
        share=controller.shares(observed)[spec.public_name(name)][name],
        rollout=messages.RolloutStatus(phase=rollout.phase, is_running=rollout.is_running, text=str(rollout))
        if rollout
        else None,
        pools=pools,
        **controller.slis[name].recent(),  # type: ignore[arg-type]
    )


def _pin(pin: Pin) -> messages.PinStatus:
    return messages.PinStatus(
        pools={role.value: n for role, n in pin.pools.items()}, is_ratio=pin.is_ratio, until_s=pin.until_s
    )
