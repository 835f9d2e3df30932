"""A stand-in for the pynvml module. NVML's first GPU is busy with someone else's work."""

from types import SimpleNamespace

UUID = "5f1c9a52-0000-4000-8000-00000000cafe"
STEP = 0.097  # The counter moves about ten times a second, out of step with any reader.
LOST_PER_READ = 0.01  # Seconds of energy, as published for one RTX 4090.


class NVMLError(Exception):
    pass


class Nvml:
    NVMLError = NVMLError
    NVML_SUCCESS = 0
    NVML_DEVICE_MIG_ENABLE = 1
    NVML_FI_DEV_POWER_INSTANT = 186

    def __init__(self):
        self.offers = {"driver", "counter", "instant", "power", "utilisation"}
        self.gpus = {"GPU-00000000-0000-4000-8000-000000000bad": "other", f"GPU-{UUID}": "ours"}
        self.mig = False
        self.sessions = 0
        self.joules = self.watts = self.mean_watts = self.busy = 0.0
        self.lost_per_read, self.lost, self.counter_reads = LOST_PER_READ, 0.0, 0

    def _require(self, feature: str, gpu: str = "ours") -> None:
        assert gpu == "ours", "read the wrong GPU"
        if not self.sessions:
            raise NVMLError("Uninitialized")
        if feature not in self.offers:
            raise NVMLError("Not Supported")

    def nvmlInit(self):
        if "driver" not in self.offers:
            raise NVMLError("Driver Not Loaded")
        self.sessions += 1

    def nvmlShutdown(self):
        self.sessions -= 1

    def nvmlDeviceGetHandleByUUID(self, uuid):
        self._require("driver")
        if uuid not in self.gpus:
            raise NVMLError("Not Found")
        return self.gpus[uuid]

    def nvmlDeviceGetMigMode(self, gpu):
        if not self.mig:
            raise NVMLError("Not Supported")
        return [1, 1]

    def nvmlDeviceGetTotalEnergyConsumption(self, gpu):
        self._require("counter", gpu)
        self.counter_reads += 1
        self.lost += self.watts * self.lost_per_read
        return 7_000_000_000 + round(self.joules * 1000)

    def nvmlDeviceGetPowerUsage(self, gpu):
        self._require("power", gpu)
        # A GPU too old to have the counter gives its power now, and a new one a second's mean.
        return round((self.mean_watts if "counter" in self.offers else self.watts) * 1000)

    def nvmlDeviceGetUtilizationRates(self, gpu):
        self._require("utilisation", gpu)
        return SimpleNamespace(gpu=round(100 * self.busy), memory=7)

    def nvmlDeviceGetFieldValues(self, gpu, fields):
        self._require("driver", gpu)
        offered = fields == [186] and "instant" in self.offers
        self.lost += offered * self.watts * self.lost_per_read
        value = SimpleNamespace(uiVal=round(self.watts * 1000) if offered else 0)
        return [SimpleNamespace(nvmlReturn=0 if offered else 3, value=value)]
