"""Run in a new network namespace. It makes a second one, joins the two by a cable, and runs torchrun in each."""

import contextlib
import os
import socket
import subprocess
import sys

import psutil

from serving import Server, wait_until
from zoo_cases import expected, model_path

case, victim = sys.argv[1], int(sys.argv[2])
greedy = expected(case)["greedy"]
assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is not a new network namespace"


def end(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in (*psutil.Process(process.pid).children(recursive=True), process):
            each.kill()


with contextlib.ExitStack() as stack:
    holder = subprocess.Popen(["unshare", "--net", "sleep", "300"])
    stack.callback(end, holder)
    wait_until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    subprocess.run(f"ip link add node0 type veth peer name node1 netns {holder.pid}".split(), check=True)
    nodes = []
    for node, inside in enumerate([[], ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]]):
        for setting in ("link set lo up", f"addr add 192.0.2.{node + 1}/24 dev node{node}", f"link set node{node} up"):
            subprocess.run([*inside, "ip", *setting.split()], check=True)
        torchrun = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --node-rank {node} --master-addr 192.0.2.1"
        qserve = ["-m", "qserve.cli", model_path(case), "-tp", "2", "--device", "cpu", "--threads", "1"]
        command = [*inside, sys.executable, *torchrun.split(), *qserve]
        nodes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(end, nodes[-1])

    server = Server(8000)
    wait_until(lambda: server.is_listening() or any(node.poll() is not None for node in nodes))
    assert server.is_listening(), [node.stderr.read() for node in nodes if node.poll() is not None]
    request = {"prompt": greedy["prompt"], "max_tokens": len(greedy["ids"]), "temperature": 0}
    assert server.json("/v1/completions", request)["choices"][0]["text"] == greedy["text"]
    ranks = [psutil.Process(node.pid).children()[0] for node in nodes]
    assert "192.0.2.2" in {each.raddr.ip for each in ranks[0].net_connections() if each.raddr}
    ranks[victim].kill()
    logs = [node.communicate(timeout=30)[1] for node in nodes]
    assert f"rank {victim} has died" in logs[1 - victim], logs
