"""A teacher on a hub that lives in this process, and one in moto's S3 server on the loopback interface."""

import pytest

from tests.convert.test_model_hub import NAME, NEW, OLD, commits, hub
from tests.run.test_object_stores import bucket, s3, server
from tests.support.runs import call

__all__ = ["bucket", "commits", "hub", "s3", "server"]
pytestmark = pytest.mark.slow
SHORT = "train.steps=5"


def test_a_run_keeps_the_commit_when_the_branch_moves_and_resumes_with_no_network(place, hub):
    taught = f"train.distill.teacher={NAME}"
    place.train("whole", taught, SHORT)
    place.train("parts", taught, SHORT, "train.stop_at=2")
    hub.branches["main"] = OLD
    place.train("parts", taught, SHORT, "train.stop_at=3")
    hub.is_down = True
    place.resume("parts")
    assert place.state("parts") == place.state("whole")
    assert place.run("parts").config().train.distill.resolved.source == f"{NAME}@{NEW}"


def test_a_run_keeps_the_checkpoint_when_a_mirrored_teacher_trains_on(place, bucket):
    place.train("teacher", SHORT, f"checkpoint.mirror={bucket}/teacher", "train.stop_at=2")
    taught = f"train.distill.teacher={bucket}/teacher"
    place.train("whole", taught, SHORT)
    place.train("parts", taught, SHORT, "train.stop_at=2")
    call("train", "--resume", "teacher")
    place.resume("parts")
    assert place.state("parts") == place.state("whole")
