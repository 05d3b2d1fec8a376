"""DDP with checkpoints, for the soak."""

import injection
import torch
import torch.distributed as dist

import rankguard

dist.init_process_group("gloo")
rank = dist.get_rank()
wrong_calls = {
    "deadlock": lambda peer: dist.recv(torch.zeros(1), peer),
    "mismatch": lambda _: dist.barrier(),
}
torch.manual_seed(0)
# With one tensor, no rebuilding of buckets can change the order of the sums.
model = torch.nn.Linear(16, 1, bias=False)
saved = rankguard.latest_checkpoint()
first = int((saved / "step").read_text()) if saved else 0
if saved:
    model.load_state_dict(torch.load(saved / f"{rank}.pt"))
replica = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(first, injection.STEPS):
    injection.before_step(step, wrong_calls)
    x = torch.randn(32, 16, generator=torch.Generator().manual_seed(3 * step + rank))
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(replica(x), x.sum(1, keepdim=True).sin()).backward()
    optimizer.step()
    if (step + 1) % injection.SAVE_EVERY == 0:
        with rankguard.checkpoint(step + 1) as folder:
            (folder / "step").write_text(str(step + 1))
            injection.in_save(step)
            torch.save(model.state_dict(), folder / f"{rank}.pt")
injection.print_result(model.weight.detach().numpy().tobytes())
dist.destroy_process_group()
