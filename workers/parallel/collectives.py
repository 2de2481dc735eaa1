"""The collectives of one rank, through torch.distributed: NCCL between cards, and gloo for all else."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from greenroom.kernels.ops import Vector
from greenroom.kernels.parallel_ops import Rows
from greenroom.spec.errors import SetupError
from greenroom.spec.parallel import Share
from greenroom.workers.parallel.process_groups import join_store, open_group, serve_store
from greenroom.workers.patience import Patience

_TRADE = 1  # the tag of a collective's transfers. That of a plain send is 0


class Collectives:
    """It is made before the model is recorded, and connected before the first step."""

    def __init__(self, share: Share, patience: Patience) -> None:
        self._share = share
        self._patience = patience
        self._store: Any = None
        self._on_host: Any = None
        self._groups: dict[int, Any] = {}  # by size: the run of that many ranks that this one is in
        self._keeps_order = True

    def listen(self, address: str, timeout_s: float) -> int:
        """For rank 0. Returns the store's port."""
        self._store = serve_store(address, 0, timeout_s)
        return int(self._store.port)

    def connect(
        self, store_at: tuple[str, int], address: str, timeout_s: float, device: str, exact: bool
    ) -> None:
        """On the thread that runs the steps. No collective will wait for longer than the timeout."""
        share, layout = self._share, self._share.layout
        self._keeps_order = exact or device == "cpu"

        def join(size: int, on: str) -> Any:
            ranks = share.neighbours(size)
            name, rank = f"{ranks}/{on == 'cpu'}", ranks.index(share.rank)
            return open_group(
                self._store, name, rank=rank, size=size, address=address, device=on, timeout_s=timeout_s
            )

        with self._together():
            self._store = self._store or join_store(*store_at, timeout_s)
            for size in sorted({layout.num_ranks, layout.tensor, layout.context} - {1}):
                self._groups[size] = join(size, device)
            everyone = self._groups[layout.num_ranks]
            self._on_host = everyone if device == "cpu" else join(layout.num_ranks, "cpu")

    def send(self, rows: Rows, rank: int) -> None:
        tensor = torch.as_tensor(rows).contiguous()
        with self._together():
            self._between(tensor).send([tensor], rank, 0).wait()

    def receive(self, rows: Rows, rank: int) -> None:
        target = torch.as_tensor(rows)
        tensor = target.contiguous()
        with self._together():
            self._between(tensor).recv([tensor], rank, 0).wait()
        if tensor is not target:
            target.copy_(tensor)

    def collect(self, own: Rows, out: Rows, columns: Sequence[range]) -> None:
        """On rank 0, from rank i's `send_columns`: `columns[i]` of `out`."""
        whole = torch.as_tensor(out)
        whole[:, : len(columns[0])] = torch.as_tensor(own)
        for rank, theirs in list(enumerate(columns))[1:]:
            self.receive(whole[:, theirs.start : theirs.stop], rank)

    def send_columns(self, own: Rows) -> None:
        self.send(torch.as_tensor(own).float(), 0)

    def sum(self, own: Rows, out: Rows) -> None:
        """Over the stage. An all-reduce adds in an order that depends on the size of the batch."""
        total, size = torch.as_tensor(out), self._share.layout.tensor
        if not self._keeps_order:
            with self._together():
                self._groups[size].allreduce([total.copy_(torch.as_tensor(own))]).wait()
            return
        first, *others = self._gather(torch.as_tensor(own), size)
        total.copy_(first)
        for other in others:
            total += other

    def join_heads(self, parts: Sequence[Rows], outs: Sequence[Rows], sources: Sequence[range]) -> None:
        """Over the context group. Each of `outs` is that part from each of its ranks, side by side."""
        size, own = self._share.layout.context, [torch.as_tensor(part) for part in parts]
        widths = [part.shape[1] for part in own]
        gathered = [torch.split(each, widths, dim=1) for each in self._gather(torch.cat(own, dim=1), size)]
        for index, (out, ranks) in enumerate(zip(outs, sources, strict=True)):
            for target, rank in zip(
                torch.split(torch.as_tensor(out), widths[index], dim=1), ranks, strict=True
            ):
                target.copy_(gathered[rank % size][index])

    def merge_stripes(self, mixed: Rows, log_weights: Rows, out: Rows, sinks: Vector | None) -> None:
        """Each rank has attended with all the group's heads to its stripe, and is left with its own heads.

        The stripes count by the softmax of their log weights, in which a sink is one more, with no value.
        """
        size, logs = self._share.layout.context, torch.as_tensor(log_weights)
        rows, heads = logs.shape
        by_head = torch.cat(
            [torch.as_tensor(mixed).reshape(rows, heads, -1).float(), logs[..., None]], dim=-1
        )
        sent = by_head.reshape(rows, size, heads // size, -1).transpose(0, 1).contiguous()
        if sent.is_cuda:
            with self._together():
                self._groups[size].alltoall_base(stripes := torch.empty_like(sent), sent, [], []).wait()
        else:
            stripes = torch.stack(self._trade(list(sent)))

        # In 64 bits, processors differ in exp by too little to show in 32.
        logs = stripes[..., -1:].double()
        if sinks is not None:
            logs = torch.cat([logs, torch.as_tensor(sinks).double()[:, None].expand(1, rows, -1, 1)])
        weights = (logs - logs.amax(0)).exp()
        shares = (weights / sum(weights)).float()
        total = sum(
            (part[..., :-1] * share).where(share > 0, 0.0)
            for part, share in zip(stripes, shares, strict=False)
        )
        torch.as_tensor(out).copy_(torch.as_tensor(total).flatten(1))

    def _gather(self, own: torch.Tensor, size: int) -> list[torch.Tensor]:
        own = own.contiguous()
        if not own.is_cuda:
            return self._trade([own] * size)
        parts = [torch.empty_like(own) for _ in range(size)]
        with self._together():
            self._groups[size].allgather([parts], [own]).wait()
        return parts

    def _trade(self, sent: list[torch.Tensor]) -> list[torch.Tensor]:
        """Part i goes to rank i of the group. gloo's own all-to-all would first wake a thread to do it."""
        group, own = self._groups[len(sent)], self._share.rank % len(sent)
        parts = [part if rank == own else torch.empty_like(part) for rank, part in enumerate(sent)]
        others = [rank for rank in range(len(sent)) if rank != own]
        with self._together():
            transfers = [group.recv([parts[rank]], rank, _TRADE) for rank in others]
            transfers += [group.send([sent[rank]], rank, _TRADE) for rank in others]
            for transfer in transfers:
                transfer.wait()
        return parts

    def _between(self, tensor: torch.Tensor) -> Any:
        return self._groups[self._share.layout.num_ranks] if tensor.is_cuda else self._on_host

    @contextmanager
    def _together(self) -> Iterator[None]:
        try:
            with self._patience.waiting():
                yield
        except RuntimeError as error:
            raise SetupError(
                f"Rank {self._share.rank} lost touch with another: {str(error).splitlines()[0]}",
                "See that rank's log. Between machines, ranks must reach each other on any port.",
            ) from None


def spare_the_cores() -> None:
    """For a rank whose kernels have threads of their own, beside which torch's would only spin."""
    torch.set_num_threads(1)
