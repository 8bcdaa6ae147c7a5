"""Batch scripts whose output is known from the real Slurm. `./run test-slurm` checks that it still is."""

import re
from pathlib import Path

from tests.support.checkout import CHECKOUT

EXAMPLES = CHECKOUT / "examples" / "slurm"

# It calls the job's machines A and B, and sorts what the tasks of a step print.
STEPS = r"""#!/bin/bash
#SBATCH -N2 --ntasks-per-node 2 -c2 --gpus-per-node=2 --mem=1G -t 5 -J steps -A lab
#SBATCH -o %x-%j.out -e %x-%j.err
hosts=($(scontrol show hostnames))
export A=${hosts[0]} B=${hosts[1]}
show() { for name; do echo -n "${name#SLURM_}=${!name} "; done; echo; }
where() { [ $SLURMD_NODENAME = $A ] && echo -n A || echo -n B; }
task() { echo "$SLURM_PROCID$(where)$SLURM_LOCALID/$SLURM_NODEID/$SLURM_NTASKS[$CUDA_VISIBLE_DEVICES]"; }
export -f show where task
step() { echo "$1:" $(srun "${@:2}" bash -c task | sort); }
show SLURM_{JOB_NAME,JOB_ACCOUNT,JOB_NUM_NODES,NTASKS,NTASKS_PER_NODE,TASKS_PER_NODE,PROCID}
show SLURM_{CPUS_PER_TASK,JOB_CPUS_PER_NODE,GPUS_PER_NODE,GPUS_ON_NODE,MEM_PER_NODE}
show MASTER_ADDR PET_NNODES
srun -l bash -c 'show SLURM_{STEP_ID,STEP_NUM_TASKS,STEP_TASKS_PER_NODE,GTIDS,NNODES}' | sort | tail -n 1
step plain
step three -n3
step cyclic -m cyclic --cpu-bind=none --jobid $SLURM_JOB_ID
step second --nodes=1 --ntasks=1 -w $B
step bound --gpus-per-task=1
srun bash -c 'exit $SLURM_PROCID'; echo "highest $?"
srun -K bash -c '[ $SLURM_PROCID = 1 ] && exit 3; exec sleep 60'; echo "bad exit $?"
srun -W1 bash -c '[ $SLURM_PROCID = 1 ] || exec sleep 60'; echo "wait $?"
srun -N1 -n1 no-such-program; echo "missing $?"
srun -N3 true; echo "too many $?"
echo input | srun -n2 -l -o 'task-%s-%2t-%n.txt' cat
scontrol show hostnames 'gpu[08-10,3],x' | xargs
"""
STEPS_FILES = {
    "steps-JOB.out": """\
JOB_NAME=steps JOB_ACCOUNT=lab JOB_NUM_NODES=2 NTASKS=4 NTASKS_PER_NODE=2 TASKS_PER_NODE=2(x2) PROCID=0
CPUS_PER_TASK=2 JOB_CPUS_PER_NODE=4(x2) GPUS_PER_NODE=2 GPUS_ON_NODE=2 MEM_PER_NODE=1024
MASTER_ADDR= PET_NNODES=
3: STEP_ID=0 STEP_NUM_TASKS=4 STEP_TASKS_PER_NODE=2(x2) GTIDS=2,3 NNODES=2
plain: 0A0/0/4[0,1] 1A1/0/4[0,1] 2B0/1/4[0,1] 3B1/1/4[0,1]
three: 0A0/0/3[0,1] 1A1/0/3[0,1] 2B0/1/3[0,1]
cyclic: 0A0/0/4[0,1] 1B0/1/4[0,1] 2A1/0/4[0,1] 3B1/1/4[0,1]
second: 0B0/0/1[0,1]
bound: 0A0/0/4[0] 1A1/0/4[1] 2B0/1/4[0] 3B1/1/4[1]
highest 3
bad exit 143
wait 137
missing 2
too many 1
gpu08 gpu09 gpu10 gpu3 x
""",
    "task-10-00-0.txt": "0: input\n",
    "task-10-01-1.txt": "1: input\n",
}
# By script: the files that it leaves.
KNOWN = {
    "steps": (STEPS, STEPS_FILES),
    "one machine": (
        (EXAMPLES / "one-machine.sbatch").read_text(),
        {
            "one-JOB.out": "one has 4 CPUs, 2 GPUs and 4096 MB\n"
            "0: task 0 of 2 sees GPU 0\n1: task 1 of 2 sees GPU 1\n",
            "one-JOB.err": "this goes to the other file\n",
        },
    ),
    "array": (
        (EXAMPLES / "array.sbatch").read_text(),
        {f"sweep-JOB_0{n}.out": f"seed {n}, one of 5 from 1 to 9 in steps of 2\n" for n in (1, 3, 5, 7, 9)},
    ),
}


def files_of(job, folder):
    """With JOB for the job's id in their names. srun's messages are its own, so their file is left out."""
    files = {
        re.sub(rf"^(?!task)(\w+)-{job}(?=[._])", r"\1-JOB", path.name): re.sub(" +\n", "\n", path.read_text())
        for path in Path(folder).iterdir()
        if path.suffix != ".sbatch"
    }
    files.pop("steps-JOB.err", None)
    return files
