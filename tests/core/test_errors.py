import pickle

import pytest

import tfnetlocal as nl


class SettingCountError(nl.InputError):
    def __init__(self, party, *, count):
        super().__init__(f"{party} has {count} settings.")
        self.count = count


@pytest.mark.parametrize(
    "make_error",
    [nl.Interrupted, nl.FitInterrupted, lambda result: nl.SweepFailed("No worker.", result)],
)
def test_an_exception_is_pickled_with_its_result(make_error):
    error = make_error(nl.sweep(lambda v: nl.catalog.chsh(v), v=[0.1, 0.2]))
    error.add_note("A note.")
    restored = pickle.loads(pickle.dumps(error))
    assert (type(restored), restored.args) == (type(error), error.args)
    assert restored.__notes__ == ["A note."]
    assert restored.result.to_json() == error.result.to_json()


def test_a_subclass_is_pickled_whatever_its_constructor():
    restored = pickle.loads(pickle.dumps(SettingCountError("A", count=2)))
    assert (str(restored), restored.count) == ("A has 2 settings.", 2)
