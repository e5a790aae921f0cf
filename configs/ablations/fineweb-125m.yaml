# 125M parameters on FineWeb-Edu, as bytes, for one H100 or TPU host. First fetch two files of its 10BT sample:
#   hf download HuggingFaceFW/fineweb-edu --repo-type dataset --include 'sample/10BT/00[01]_*' --local-dir fineweb-edu
# One seed and one rate. `learning_rates=5e-4,1e-3,2e-3 seeds=3` costs six times as much.
arms: [full, window, local-global, linear, deltanet-hybrid, dsa]
size: 125m
data: {source: fineweb-edu/sample/10BT, held_out: 0.005}
train: {eval_tokens: 8388608}
