"""The trial of `disttrain doctor`, as a case that shares a launch with other cases."""

from disttrain.doctor.findings import failures
from disttrain.doctor.trial import Trial
from tests.ranks import on_ranks


@on_ranks([])
def test_the_doctors_trial(ranks):
    findings = Trial(ranks.tmp).run()
    assert not failures(findings), "\n".join(map(str, failures(findings)))
    assert findings[-1].topic == "resume"
