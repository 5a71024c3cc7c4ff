#!/bin/sh
# run.sh MOONPOOL: what `make demo` shows.
set -eu
unset PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_HIP_ALLOC_CONF

policy=docs/demo/keep_big_blocks.lua
printf "A recording of GPT-2 training, on a card where PyTorch's rules run out of memory and this policy does not:\n\n"
sed 's/^./    &/' $policy
set -- "$1" replay docs/demo/gpt2.pickle.gz --capacity 24200MiB --policy pytorch --policy $policy --smallest
printf '\n$ %s\n\n' "$*"
# Status 1 says that the job did not fit under some policy, which is the point here.
"$@" || [ $? = 1 ]
printf '\nThe same job on a card that is a tenth smaller than its peak, where only the shortfall goes to host memory:\n'
set -- "$1" replay docs/demo/gpt2.pickle.gz --capacity 21000MiB --policy default --policy spill:budget=4GiB
printf '\n$ %s\n\n' "$*"
"$@" || [ $? = 1 ]
printf '\nNext, a job of your own: %s replay FILE --policy pytorch --policy default\n' "$1"
