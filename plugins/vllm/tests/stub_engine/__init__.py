"""A real vLLM engine core, of whichever release is on the path, over workers that compute nothing.

Import this before vLLM. The official wheels find no device here, so they are given a platform that needs none.
"""

import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum


class StubPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True


vllm.platforms.current_platform = StubPlatform()
