"""The closed list of things that can limit a run's speed, each with its remedy."""

from dataclasses import dataclass

_REMEDIES = {
    "cpu": ("the CPU", "Add cores or machines, or do less to each image, as with --skip_reencode True."),
    "link": ("the link", "More requests bring no more bytes. Use a faster link, or more machines."),
    "host": (
        "the host {host}",
        "It gets as much as it takes. Shuffle the list, so that other hosts' rows run beside it.",
    ),
    "dns": ("DNS", "Name faster resolvers with --dns_servers."),
    "router": ("dropped connections", "A router, firewall or resolver drops them past some count. Raise its limit."),
    "disk": ("the disk", "Put --output_folder or --work_dir on a faster or emptier one."),
    "memory": ("memory", "Raise --max_memory, or lower --processes_count."),
    "files": ("the limit on open files", "Raise `ulimit -n`."),
    "connections": ("the most connections for one process", "Raise --processes_count."),
    "slow_replies": ("the last, slow replies", "Lower --timeout or --retries to give them up sooner."),
    "outage": ("a network that does not answer", "Check the connection, DNS and proxy settings."),
    "thread_count": ("--thread_count", "Leave it out, and the number is found by itself."),
    "max_per_host": ("--max_per_host", "Raise it, if the hosts allow that."),
    "max_requests_per_second": ("--max_requests_per_second", "Raise it, if the hosts allow that."),
    "max_bandwidth": ("--max_bandwidth", "Raise it, if the link has more to spare."),
}


@dataclass(frozen=True)
class Bottleneck:
    kind: str
    host: str = ""

    @property
    def name(self) -> str:
        return _REMEDIES[self.kind][0].format(host=self.host)

    @property
    def remedy(self) -> str:
        return _REMEDIES[self.kind][1]
