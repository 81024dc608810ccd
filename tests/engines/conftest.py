import os
import tempfile

# vLLM stays on loopback, with telemetry off. Its cache is new, so that no graph of an earlier run is served.
_CACHE = tempfile.TemporaryDirectory()
os.environ |= {
    "VLLM_CACHE_ROOT": _CACHE.name,
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
