"""The CUDA path: its logic on stand-ins, and the real thing where there is a GPU."""

from contextlib import contextmanager

import pytest
import torch

from seqloader import BatchSeqLoader, WindowLoader
from seqloader.client import assembly, device, nests
from tests.batches import counting, digest, digests

OPTIONS = {"epochs": 2, "frame_stack": 3, "tail": "pack"}


def make(*model, **options):
    return BatchSeqLoader(3, counting([9, 4, 14], images=True), 4, *model, **OPTIONS, **options)


@pytest.fixture
def calls(monkeypatch):
    """Takes the CUDA route on the CPU, and lists what it asks of CUDA."""
    calls = []

    class Stream:
        def __init__(self, device=None, name="side"):
            self.name = name

        def record_event(self):
            calls.append(("record", self.name))
            return len(calls)

        def wait_event(self, event):
            calls.append(("wait", self.name, calls[event - 1]))

    @contextmanager
    def on(stream):
        calls.append(("enter", stream.name))
        yield
        calls.append(("leave", stream.name))

    def pinned(tensor):
        calls.append(("pin", tensor.dtype))
        return tensor.clone()

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream(name="trainer"))
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda it, on: calls.append((on.name, id(it)))
    )
    monkeypatch.setattr(device, "pinned", pinned)
    monkeypatch.setattr(assembly, "route_to", device.SideStream)
    return calls


def test_one_pinned_copy_goes_on_the_side_stream_and_the_trainers_stream_waits_for_it(calls):
    with make() as loader:
        batch = loader.get_batch()
    assert calls[:5] == [
        ("enter", "side"),
        ("pin", torch.uint8),
        ("record", "side"),
        ("leave", "side"),
        ("wait", "trainer", ("record", "side")),
    ]
    assert set(calls[5:]) == {("trainer", id(it)) for it in nests.tensors(batch).values()}


def test_the_side_stream_route_gives_the_same_batches(calls, monkeypatch):
    routed = digests(make())
    monkeypatch.undo()
    assert routed == digests(make())


def test_images_travel_as_bytes_unless_they_stay_on_the_cpu(monkeypatch):
    layouts, tensors = [], device.Direct.tensors
    monkeypatch.setattr(device.Direct, "tensors", lambda *it: layouts.append(it[2]) or tensors(*it))
    with BatchSeqLoader(1, counting([9], images=True), 4, device="meta") as loader:
        assert loader.get_batch().screen.dtype == torch.float32
    assert layouts[0].places["obs/pov"][2] == "uint8"


@pytest.mark.parametrize("preload", [False, True])
def test_nothing_is_read_back_from_the_device(preload):
    """Meta tensors have no values, so whatever would synchronise a GPU raises on them."""
    with make(torch.nn.LSTM(2, 4).to("meta"), preload=preload) as loader:
        for batch in loader:
            assert all(it.is_meta for it in nests.tensors([batch, batch.hidden]).values())
            loader.put_back(batch.hidden)


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}, {"preload": True}])
def test_cuda_batches_equal_cpu_batches_without_a_synchronisation(options):
    rnn, batches = torch.nn.LSTM(2, 4), []
    with make(rnn, **options) as loader:
        rnn.cuda()
        try:
            for batch in loader:
                loader.put_back(batch.hidden)
                batches.append(batch)
                torch.cuda.set_sync_debug_mode("error")
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(batch.screen.is_cuda for batch in batches)
    assert [digest(batch.to("cpu")) for batch in batches] == digests(make())


@pytest.mark.cuda
def test_a_batch_is_not_overwritten_while_a_busy_gpu_has_yet_to_read_it():
    def sums(device):
        found = []
        data = counting([99], images=True)
        with WindowLoader(data, 4, batch_size=8, epochs=9, workers=2, device=device) as loader:
            for batch in loader:
                if device == "cuda":
                    torch.cuda._sleep(10**7)
                found.append(batch.screen.double().sum())
        return torch.stack(found).tolist()

    assert sums("cuda") == sums("cpu")


@pytest.mark.cuda
def test_a_checkpoint_moves_between_devices():
    rnn = torch.nn.GRU(2, 4).cuda()
    with make(rnn) as one, make(torch.nn.GRU(2, 4)) as two:
        one.put_back(one.get_batch().hidden + 1)
        two.load_state_dict(one.state_dict())
        assert torch.equal(one.get_batch().hidden.cpu(), two.get_batch().hidden)
