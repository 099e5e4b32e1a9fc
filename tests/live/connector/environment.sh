# Makes the connector and the CPU kernels visible to vLLM. Source it from the repository's root.
plugin=$PWD/build/vllm-plugin/cpu_kernels-0.dist-info
mkdir -p "$plugin"
printf 'Metadata-Version: 2.1\nName: cpu-kernels\nVersion: 0\n' >"$plugin/METADATA"
printf '[vllm.platform_plugins]\ncpu_kernels = cpu_plugin:platform\n' >"$plugin/entry_points.txt"
export PYTHONPATH=$PWD/build/python:$PWD/build/vllm-plugin:$PWD/tests/live/connector
export HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_SERVER_DEV_MODE=1
export OMP_NUM_THREADS=1 VLLM_CPU_OMP_THREADS_BIND=nobind TORCHDYNAMO_DISABLE=1
