# Pairs two real vLLM servers on the CPU through the proxy, with vLLM's own NixlConnector. Arguments go to pytest.

source tests/live/routing/setup.sh
"$KVATLAS_VLLM_PYTHON" -m pip install -q pytest pytest-timeout nixl==1.5.2
UCX_TLS=tcp UCX_NET_DEVICES=lo tests/live/isolated "$KVATLAS_VLLM_PYTHON" -m pytest -q --timeout 1800 \
  tests/live/routing/check_pairs.py "$@"
