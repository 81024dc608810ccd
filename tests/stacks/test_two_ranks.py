import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests import processes
from tests.oracle import assert_close
from tests.stacks import models


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_ddp_fsdp_dtensor_and_a_checkpoint_loaded_on_one_rank(tmp_path):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    processes.run(*launcher, "-m", "tests.stacks.ranks", tmp_path)

    model, features = models.make(seed=1), models.batch(5)
    model.gate.freeze()
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    torch.testing.assert_close(model.state_dict(), models.make().state_dict(), rtol=0, atol=0)
    assert_close(model(features), models.exact(models.make())(features.double()))
