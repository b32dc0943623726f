"""What each kind of failure prints. This file is data: `dmon.health.failure` does the reasoning.

The first signature that matches a line decides. Named groups become the finding's facts. Each signature has a
sample, which the tests run.
"""
# ruff: noqa: E501

from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

# own: the process's own fault. victim: it failed because it lost a peer. waiting: it timed out in a collective.
# outside: the scheduler or a user ended the job. exit: a launcher says how a process ended.
# hint: explains a failure, but is not one. restart: a new attempt begins, so earlier findings no longer count.
FindingRole: TypeAlias = Literal["own", "victim", "waiting", "outside", "exit", "hint", "restart"]


@dataclass(frozen=True)
class Signature:
    """A message that a known kind of failure prints."""

    role: FindingRole
    cause: str
    pattern: str
    sample: str
    # False for words that are also found in warnings and prose, and count only in an exception's message.
    alone: bool = True


# The role that follows from a cause, unless the message is a hint. Any other cause's role is "own".
_ROLES: dict[str, FindingRole] = {"collective_timeout": "waiting", "peer_lost": "victim"}
_ROLES |= dict.fromkeys(("time_limit", "preempted", "node_failure", "interrupted"), "outside")
_hint = partial(Signature, "hint")
_exit = partial(Signature, "exit", "")


def _on_any_line(cause: str, pattern: str, sample: str) -> Signature:
    return Signature(_ROLES.get(cause, "own"), cause, pattern, sample)


def _in_exception(cause: str, pattern: str, sample: str, role: FindingRole | None = None) -> Signature:
    return Signature(role or _ROLES.get(cause, "own"), cause, pattern, f"RuntimeError: {sample}", alone=False)


def _cancelled(cause: str, reason: str, sample: str) -> Signature:
    """Slurm's notice that it has ended a job."""
    notice = r"\*\*\* (?:JOB|STEP) \S+ (?:ON \S+ )?CANCELLED AT \S+ "
    line = f"slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05 {sample} ***"
    return _on_any_line(cause, notice + reason, line)


# For an exception that no signature matches.
ANY_EXCEPTION = _in_exception("exception", "", "")
_STATE = r"(?:^ *(?:Job ?)?State *[:=] *|^\d+(?:_\d+)?[ |](?=.*\d:\d).*?[ |])"
_AGENT = r"(?:^[IWE]\d{4} [\d:.]+ (?P<agent>\d+) .{0,200})?"
_EVICTION = r"(?:^Message:| Evicted +(?:pod/(?P<host>[\w.-]+)|\S+ +kubelet)) +"
_PEER = r"(?: \[?(?P<peer>[\w.-]+)\]?[<:])?"

SIGNATURES = (
    # This comes first for speed: every rank of a large job prints it several times.
    _on_any_line(
        "collective_timeout",
        r"Watchdog caught collective operation timeout(?:: WorkNCCL\((?:SeqNum=(?P<seq>\d+), )?OpType=(?P<op>\w+)(?:, (?:NumelIn=|TensorShape=)(?P<shape>\d+|\[[^=]*\]))?)?",
        "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE, NumelIn=4, NumelOut=4",
    ),
    # Schedulers, the kernel and drivers.
    _cancelled("time_limit", "DUE TO TIME LIMIT", "DUE TO TIME LIMIT"),
    _cancelled("preempted", "DUE TO (?:PREEMPTION|JOB REQUEUE)", "DUE TO PREEMPTION"),
    _cancelled("node_failure", "DUE TO NODE FAIL", "DUE TO NODE FAILURE"),
    _exit(
        r"\*\*\* (?:JOB|STEP) \S+ ON \S+ (?P<of_job>FAILED|CANCELLED AT \S+ DUE TO TASK FAILURE)",
        "slurmstepd: error: *** JOB 7 ON n1 FAILED (non-zero exit code or other failure mode) ***",
    ),
    _cancelled("interrupted", "", ""),
    _on_any_line(
        "hardware",
        r"\*\*\* (?:JOB|STEP) \S+ ON (?P<host>[\w.-]+) UNCORRECTABLE MEMORY ERROR",
        "slurmstepd: error: *** STEP 7.0 ON n1 UNCORRECTABLE MEMORY ERROR AT 2026-01-02T03:04:05 ***",
    ),
    # A job's state, as sacct, seff, scontrol and many sites' epilogues print it.
    _on_any_line("time_limit", _STATE + "TIMEOUT", "State: TIMEOUT (exit code 0)"),
    _on_any_line("host_oom", _STATE + "OUT_OF_MEMORY", "State: OUT_OF_MEMORY (exit code 0)"),
    _exit(r"^Exited with exit code (?P<code>\d+)\.$", "Exited with exit code 2."),
    _on_any_line("node_failure", _STATE + "NODE_FAIL", "   JobState=NODE_FAIL Reason=NodeDown"),
    _exit(
        _STATE + r"(?P<of_job>FAILED)(?: \(exit code (?P<code>[1-9]\d*)| Reason=|[ |]+\d+:\d|$)",
        "State: FAILED (exit code 1)",
    ),
    _on_any_line(
        "node_failure",
        r"srun: error: Node failure on (?P<host>[\w.-]+)",
        "srun: error: Node failure on n3",
    ),
    _on_any_line(
        "node_failure",
        r"(?:ORTE|PRTE) has lost communication with (?:.{0,400}(?:Remote daemon ?: \S+ on node|hostname:) +(?P<host>[\w.-]+))?",
        "ORTE has lost communication with a remote daemon.",
    ),
    _exit(
        r"^pdsh@\S+ (?P<host>[\w.-]+): (?P<ssh>ssh) exited with exit code (?P<code>\d+)",
        "pdsh@n1: n2: ssh exited with exit code 1",
    ),
    _on_any_line(
        "time_limit",
        r"PBS: job killed: walltime|^TERM_RUNLIMIT|\bDeadlineExceeded\b",
        "=>> PBS: job killed: walltime 62 exceeded limit 60",
    ),
    _on_any_line(
        "preempted",
        r"^TERM_PREEMPT|Caught signal \w+ on \S+ this job is preempted",
        "TERM_PREEMPT: job killed after preemption.",
    ),
    _on_any_line(
        "time_limit",
        r"Caught signal (?P<signal>\w+) on \S+ this job is timed-out",
        "Caught signal SIGUSR2 on n1: this job is timed-out.",
    ),
    _on_any_line(
        "host_oom",
        r"srun: error: (?P<host>[\w.-]+): tasks? (?:(?P<task>\d+)|(?P<tasks>[\d,-]+)): Out Of Memory",
        "srun: error: n2: task 1: Out Of Memory",
    ),
    _on_any_line(
        "host_oom",
        r"Detected \d+ oom[-_]kill event|Exceeded (?:job|step) memory limit|^TERM_MEMLIMIT|PBS: job killed: v?mem",
        "slurmstepd: error: Detected 2 oom_kill events in StepId=7.0.",
    ),
    _on_any_line(
        "host_oom",
        r"^(?P<host>[a-z][\w.-]+) +\d+/\d+ +OOMKilled\b|Reason: +OOMKilled",
        "job-worker-2   0/1   OOMKilled   0   5m",
    ),
    _on_any_line(
        "host_oom",
        _EVICTION + r"(?:The node was low on resource: memory|Pod was rejected.{0,40}MemoryPressure)",
        "Message:  The node was low on resource: memory.",
    ),
    _on_any_line(
        "disk_full",
        _EVICTION
        + r"(?:The node was low on resource: ephemeral|Pod ephemeral local storage usage exceeds|Usage of EmptyDir volume .{1,80} exceeds)",
        "Message:  The node was low on resource: ephemeral-storage.",
    ),
    _on_any_line(
        "preempted",
        r"^(?:(?P<host>[a-z][\w.-]+) +\d+/\d+|Reason:) +(?P<evicted>Evicted|Preempting|NodeShutdown)\b",
        "job-worker-2   0/1   Evicted   0   5m",
    ),
    _hint(
        "host_oom",
        r"[Oo]ut of memory: Kill(?:ed)? process (?P<pid>\d+)",
        "[81.2] Out of memory: Killed process 412 (python)",
    ),
    # The Xids that NVIDIA puts down to the hardware. Others, such as 13, 31 and 43, are a program's faults.
    _hint(
        "hardware",
        r"NVRM: Xid \S+ (?:48|6[1-4]|74|79|9[245]|119|120|140|149),(?: pid=(?P<pid>\d+))?",
        "NVRM: Xid (PCI:0000:3b:00): 79, pid=5, GPU has fallen off the bus.",
    ),
    _hint(
        "hardware",
        r"NCCL WARN NET/IB.{0,80}async (?:fatal )?event.{0,40}(?:port error|fatal|catastrophic)",
        "n3:7:9 [0] net_ib.cc:1 NCCL WARN NET/IB : mlx5_0:1 Got async event : port error",
    ),
    # Launchers and shells.
    Signature(
        "restart",
        "",
        r"^harness: logging to|[Rr]estarting worker group|will restart worker group|Starting with JobEnvironment",
        "[default] Worker group FAILED. 2/3 attempts left; will restart worker group",
    ),
    _exit(
        _AGENT + r"failed \(exitcode: (?P<code>-?\d+)\) local_rank: (?P<local>\d+) \(pid: (?P<pid>\d+)\)",
        "failed (exitcode: -9) local_rank: 1 (pid: 77) of binary: python",
    ),
    _hint(
        "ended_by_launcher",
        _AGENT + r"(?:Sending process|Unable to shutdown process|Killing subprocess) (?P<pid>\d+)",
        "Sending process 76 closing signal SIGTERM",
    ),
    _on_any_line(
        "interrupted",
        r"Received (?:Signals\.)?(?P<signal>\w+) death signal|SignalException: Process \d+ got signal: (?P<code>\d+)",
        "Received 15 death signal, shutting down workers",
    ),
    _on_any_line(
        "interrupted",
        r"Main process received (?P<signal>SIG[A-Z]+), exiting",
        "[launch.py:1:sigkill_handler] Main process received SIGTERM, exiting",
    ),
    _on_any_line(
        "interrupted",
        r"^(?:\^C)?KeyboardInterrupt\b|Detected KeyboardInterrupt|srun: (?:forcing job termination|sending Ctrl-C)",
        "KeyboardInterrupt",
    ),
    _exit(
        r"\] exits with return code = (?P<code>-?\d+)",
        "['python', 'a.py', '--local_rank=3'] exits with return code = -9",
    ),
    _exit(
        r"process rank (?P<rank>\d+) with PID (?P<pid>\d+) on node (?P<host>[\w.-]+) exited on\s+signal (?P<signal>\d+)",
        "mpirun noticed that process rank 2 with PID 9 on node n1 exited on signal 11 (Segmentation fault).",
    ),
    _exit(
        r"has exited due to process rank (?P<rank>\d+) with PID (?P<pid>\d+) on\s+node (?P<host>[\w.-]+)",
        "mpirun has exited due to process rank 2 with PID 9 on node n1 exiting improperly.",
    ),
    _exit(
        r"^MPI_ABORT was invoked on rank (?P<rank>\d+) in communicator MPI_COMM_WORLD(?:\s+with errorcode (?P<code>-?\d+))?",
        "MPI_ABORT was invoked on rank 2 in communicator MPI_COMM_WORLD with errorcode 1.",
    ),
    _exit(
        r"(?:Global r|R)ank (?P<rank>\d+) (?:\(PID (?P<pid>\d+)\) exited with|crashed with exit) code (?P<code>-?\d+)",
        "Global rank 1 (PID 5) exited with code 143",
    ),
    _exit(
        r"\[rank: (?P<rank>\d+)\] Child process with PID (?P<pid>\d+) terminated with code (?P<code>-?\d+)",
        "[rank: 1] Child process with PID 5 terminated with code -9.",
    ),
    _exit(
        r"process (?P<local>\d+) terminated with (?:signal (?P<signal>\w+)|exit code (?P<code>\d+))",
        "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGKILL",
    ),
    _exit(
        r"CalledProcessError: Command '\[.{0,300}(?:python|torchrun|deepspeed).*(?:died with <Signals\.(?P<signal>\w+)|exit status (?P<code>\d+))",
        "subprocess.CalledProcessError: Command '['python', 'a.py']' died with <Signals.SIGKILL: 9>.",
    ),
    _exit(
        r"srun: error: (?P<host>[\w.-]+): tasks? (?:(?P<task>\d+)|(?P<tasks>[\d,-]+)): (?:Exited with exit code (?P<code>\d+)|(?P<signal>Killed|Terminated|Aborted|Segmentation fault|Bus error|Illegal instruction|Floating point|User defined signal|Interrupt|Hangup))",
        "srun: error: n1: task 3: Killed",
    ),
    _exit(
        r"^(?P<host>[\w.-]+): rank (?P<rank>\d+) (?:exited with code (?P<code>\d+)|died from signal (?P<signal>\d+))",
        "x3001: rank 4 died from signal 9",
    ),
    _exit(
        r"BAD TERMINATION OF ONE OF YOUR|EXIT STRING: .{0,40}\(signal (?P<signal>\d+)\)|^(?:mpirun|prterun|mpiexec) detected that one or more processes exited",
        "YOUR APPLICATION TERMINATED WITH THE EXIT STRING: Killed (signal 9)",
    ),
    _exit(
        r"^(?:\S+: line \d+: +(?P<pid>\d+) )?(?P<signal>Killed|Terminated|Aborted|Segmentation fault|Bus error|Illegal instruction)(?: +\(core dumped\))?(?(pid)\s|\s*$)",
        "job.sh: line 9: 4711 Killed    python a.py",
    ),
    _exit(
        r"^ +Process name: \[(?:\[[\d,]+\]|[\w@.-]+),(?P<rank>\d+)\](?:\s+Exit code: +(?P<code>\d+))?",
        "  Process name: [[4711,1],3]",
    ),
    _exit(
        r"^= +(?:RANK (?P<rank>\d+) )?PID (?P<pid>\d+) RUNNING AT (?P<host>[\w.-]+) = +(?:KILLED BY SIGNAL: (?P<signal>\d+)|EXIT CODE)",
        "=   RANK 2 PID 9 RUNNING AT n1 =   KILLED BY SIGNAL: 11 (Segmentation fault)",
    ),
    _exit(r"^\[rank: (?P<rank>\d+)\] Received (?P<signal>SIGTERM)", "[rank: 0] Received SIGTERM: 15"),
    # Collectives that timed out or did not match.
    _hint(
        "collective_timeout",
        r"Received a dump signal.{0,200}[Ll]ast enqueued NCCL work: (?P<enqueued>\d+)",
        "Received a dump signal due to a collective timeout from rank 2. Last enqueued NCCL work: 8,",
    ),
    _on_any_line(
        "collective_timeout",
        r"Ranks? (?P<blamed>[\d, ]+) failed to pass monitoredBarrier",
        "[Rank 0]: Rank 2 failed to pass monitoredBarrier in 10 ms",
    ),
    _on_any_line(
        "collective_timeout",
        r"\[(?P<blamed>[\d, ]+)\] finished collective #\d+, but didn't join",
        "     [2] finished collective #8, but didn't join collective #9",
    ),
    _on_any_line(
        "collective_timeout",
        r"(?P<stuck>watchdog got stuck for)|Heartbeat monitor timed out|Timeout at NCCL work",
        "ProcessGroupNCCL's watchdog got stuck for 480 seconds",
    ),
    _in_exception(
        "collective_timeout",
        r"Timed out waiting \d+ms for (?:send|recv)|NCCL communicator was aborted.{0,120}[Tt]ime",
        "Timed out waiting 100ms for recv operation to complete",
    ),
    _on_any_line(
        "collective_mismatch",
        r"mismatch between collectives.{0,20}Rank (?P<rank>\d+) is running (?:inconsistent )?collective: CollectiveFingerPrint\((?:SequenceNumber=(?P<seq>\d+),? ?)?OpType=(?P<op>\w+)(?:, TensorShape=(?P<shape>\[[^\]]*\]))?",
        "Detected mismatch between collectives on ranks. Rank 0 is running collective: CollectiveFingerPrint(SequenceNumber=3, OpType=BARRIER)",
    ),
    _in_exception(
        "collective_mismatch",
        r"DDP expects same model across all ranks, but Rank (?P<rank>\d+) has (?P<parameters>\d+) params",
        "DDP expects same model across all ranks, but Rank 1 has 8 params, while rank 0 has inconsistent 9 params.",
    ),
    _in_exception(
        "collective_mismatch",
        r"op\.preamble\.length|mismatch between collectives|DDP expects same model across all ranks|appears not to match sizes of the same param|[Mm]essage truncated : rec|disagreement on list length between rank|Detected a disagreement",
        "op.preamble.length <= op.nbytes. 8 vs 4",
    ),
    # Ray's driver says that a worker is gone. Its list of possible reasons is no evidence of any.
    _in_exception(
        "node_failure",
        r"actor (?:is dead|died) because its node (?:has died|was terminated)|NodeDiedError",
        "The actor is dead because its node has died.",
    ),
    _in_exception(
        "peer_lost",
        r"\A(?!(?s:.*)running low on memory).{0,120}(?:The actor died unexpectedly|The worker died unexpectedly|ActorUnavailableError)",
        "The actor died unexpectedly before finishing this task.",
    ),
    # Faults in one process.
    _in_exception(
        "hardware",
        r"uncorrectable (?:ECC|NVLink)|ECC error|fallen off the bus|GPU is lost|(?P<secondary>Invalid access of peer GPU memory over nvlink)|CUDA error: (?:system not yet init|unknown error|hardware stack)|GPU Hang",
        "CUDA error: uncorrectable ECC error encountered",
    ),
    _on_any_line(
        "hardware",
        r"HW Exception by GPU node|Unable to determine the device handle for GPU.{0,40}(?:lost|Unknown Error)",
        "HW Exception by GPU node-4 (Agent handle: 0x1) reason :GPU Hang",
    ),
    _in_exception(
        "host_oom",
        r"DefaultCPUAllocator: (?:can't|not enough)|Cannot allocate memory|^\S*MemoryError(?<!OutOfMemoryError)|std::bad_alloc|node running low on memory",
        "DefaultCPUAllocator: can't allocate memory",
    ),
    _in_exception(
        "gpu_oom",
        r"(?i:out of memory)|OutOfMemoryError|_STATUS_ALLOC_FAILED|Failed to CUDA calloc|RESOURCE_EXHAUSTED|hipErrorOutOfMemory",
        "CUDA out of memory. Tried to allocate 2.00 GiB",
    ),
    _hint(
        "gpu_oom",
        r"NCCL WARN (?:Cuda failure (?:2 )?'out of memory'|Failed to CUDA calloc)",
        "n1:5:6 [0] alloc.h:1 NCCL WARN Failed to CUDA calloc 64 bytes",
    ),
    # A rank that catches this and prints it has left the step that the others are still in.
    _hint(
        "gpu_oom",
        r"(?:CUDA|HIP) out of memory\. Tried to allocate",
        "skipping a batch: CUDA out of memory. Tried to allocate 2.00 GiB",
    ),
    _in_exception(
        "ended_by_signal",
        r"DataLoader worker .{0,40} is killed by signal: (?:Terminated|Interrupt|Hangup)",
        "DataLoader worker (pid 5) is killed by signal: Terminated.",
        role="hint",
    ),
    _in_exception(
        "dataloader",
        r"DataLoader worker \(pid|DataLoader timed out|Pin memory thread exited|unable to (?:write to file|open shared memory object|allocate shared memory).{0,12}torch_|allocate shared memory\(shm\)|received 0 items of ancdata",
        "DataLoader worker (pid 5) is killed by signal: Bus error.",
    ),
    _hint(
        "dataloader",
        r"Unexpected (?:bus error|segmentation fault) encountered in worker",
        "ERROR: Unexpected bus error encountered in worker.",
    ),
    _in_exception(
        "disk_full",
        r"No space left on device|(?i:disk quota exceeded)|PytorchStreamWriter failed writing|unexpected pos \d+ vs|Not enough (?:free )?disk space",
        "[Errno 28] No space left on device",
    ),
    _in_exception(
        "dataloader",
        r"Caught \w+ in DataLoader worker process",
        "Caught KeyError in DataLoader worker process 2.",
    ),
    _in_exception(
        "loss_scale_collapse",
        r"loss scale already at minimum|Minimum loss scale reached",
        "Current loss scale already at minimum - cannot decrease scale anymore.",
    ),
    _hint(
        "loss_scale_collapse",
        r"OVERFLOW!.{0,60}loss scale: (?P<scale>[01](?:\.\d+)?), reducing to",
        "OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 1, reducing to 1",
    ),
    _in_exception(
        "nan_loss",
        r"found (?:NaN|Inf) in|returned nan values|(?i:\b(?:nan|non-?finite|infinite) (?:\w+ )?(?:loss|grad)|\b(?:loss|grad\w*)\b.{0,30}\b(?:nan|non-?finite|not finite)\b)|Unexpected result (?:nan|inf)",
        "Rank 1: found NaN in local grad norm",
    ),
    _on_any_line("nan_loss", r"^Loss is (?:nan|inf), stopping training", "Loss is nan, stopping training"),
    _in_exception(
        "cuda_error",
        r"(?:CUDA|HIP|cuDNN)(?: driver| runtime)? (?:error|Error)\b|CU(?:BLAS|DNN|SOLVER|FFT|SPARSE)_STATUS_|ncclUnhandledCudaError|unhandled cuda error|device-side assert|illegal memory access|miopenStatus|HIPBLAS_STATUS",
        "CUDA error: an illegal memory access was encountered",
    ),
    _on_any_line(
        "cuda_error",
        r"^Memory access fault by GPU|HSA_STATUS_ERROR_",
        "Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x0.",
    ),
    _on_any_line(
        "segfault",
        r"^Fatal Python error: (?:Segmentation fault|Bus error|Illegal instruction)|^\[(?P<host>[\w.-]+) ?: ?(?P<pid>\d+)[\d: ]*\] (?:Caught signal (?:11|7|4) |Signal: Segmentation fault)",
        "Fatal Python error: Segmentation fault",
    ),
    # The rendezvous, and lost connections.
    _in_exception(
        "rendezvous",
        r"EADDRINUSE|[Aa]ddress already in use|server socket has failed to listen|using env:// rendezvous",
        "The server socket has failed to listen on any local network address.",
    ),
    _hint(
        "rendezvous",
        r"server socket has failed to listen on any",
        "[c10d] The server socket has failed to listen on any local network address.",
    ),
    # Before the first step these say that the rendezvous failed. After it, they say that a rank has exited.
    _in_exception(
        "rendezvous",
        r"client socket has (?:timed out|failed to connect)|Rendezvous\w+Error|waiting for clients\. \d+/\d+ clients joined|Timed out initializing process group|connectFullMesh|connect\(\) timed out|Socket Timeout|wait timeout after \d+ms|retrieving ncclUniqueId|socketStartConnect|network addresses of .{0,80} cannot be retrieved|DistStoreError|ncclSystemError(?!(?s:.*)(?:remote peer|recv from))|unhandled system error(?!(?s:.*)(?:remote peer|recv from))",
        "The client socket has timed out after 60s while trying to connect to (n1, 29500).",
        role="victim",
    ),
    _in_exception(
        "peer_lost",
        r"(?:Connection closed by (?:remote )?peer|Read error|recv from|completion from peer)" + _PEER,
        "Connection closed by peer [10.0.0.2]:4100",
    ),
    _in_exception(
        "peer_lost",
        r"(?<!\d\] )(?<!\d, ')(?:Connection reset by peer|Broken pipe)|ncclRemoteError|remote process exit|DistNetworkError|[Ff]ailed to recv|NCCL communicator was aborted|successfully reached monitoredBarrier|gloo/transport/",
        "NCCL error: remote process exited or there was a network error",
    ),
    _hint(
        "peer_lost",
        r"(?:recvValue|sendBytes|recvVector) failed on SocketImpl\(.{0,200}remote=\[(?:::ffff:)?(?P<peer>[\w.-]+)\]",
        "[c10d] recvValue failed on SocketImpl(fd=3, addr=[n2]:41, remote=[n1]:29500): failed to recv",
    ),
    _on_any_line(
        "peer_lost",
        r"^An MPI communication peer process has unexpectedly disconnected(?:.{0,500}Local host: +(?P<host>[\w.-]+).{0,80}Peer host: +(?P<peer>[\w.-]+))?",
        "An MPI communication peer process has unexpectedly disconnected.",
    ),
    # glibc says this as it aborts a process.
    _hint(
        "segfault",
        r"^(?:double free or corruption|free\(\): (?:invalid|double)|malloc\(\): |corrupted (?:size|double-linked))",
        "free(): invalid pointer",
    ),
    # A program that stops before it has begun.
    _hint(
        "exception",
        r"^\S+\.py: error: |^\S*python[\d.]*: (?:can't open file|No module named)",
        "train.py: error: unrecognized arguments: --fast",
    ),
    _hint(
        "peer_lost",
        r"NCCL WARN .{0,40}(?:closed by remote peer|completion from peer|recv from)" + _PEER,
        "n1:5:6 [0] socket.cc:4 NCCL WARN Net : Connection closed by remote peer n2<41>",
    ),
)

# A line can match a signature, or begin a traceback, only if it holds one of these in lower case.
TRIGGERS = (
    "error", "exception", "traceback", "kill", "signal", "exit", "cancel", "watchdog", "nccl w", "abort", "term", "fault", "interrupt",
    "overflow", "xid", "failed", "collective", "restart", "harness: l", "jobenv", "lost comm", "deadline", "srun:", "crashed",
    "illegal", "stopping t", "memory limit", "monitor timed", "shutdown", "what():", "process name", "out of memory.",
    "state: ", "state=", "message: ", "evicted", "preempting", "name:  ", "python: ", "python3: ",
    "corrupt", "free(): ", "malloc(): ", "mpi communication", "node_fail", "out_of_mem", "timeout ", "timeout|",
)  # fmt: skip
