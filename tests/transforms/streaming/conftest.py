import pytest
from apache_beam.runners.direct import transform_evaluator
from apache_beam.transforms import userstate

_SPECS = {}


@pytest.fixture(autouse=True)
def _remember_state_specs(monkeypatch):
    """Beam inspects every method of a DoFn for each bundle, which would take half of these tests' time."""
    find = userstate.get_dofn_specs

    def remembered(dofn):
        if not type(dofn).__module__.startswith("rollbeam") and type(dofn).__name__ != "CallableWrapperDoFn":
            return find(dofn)
        if type(dofn) not in _SPECS:
            _SPECS[type(dofn)] = find(dofn)
        return _SPECS[type(dofn)]

    for module in (userstate, transform_evaluator):
        monkeypatch.setattr(module, "get_dofn_specs", remembered)
