"""Every number that the scheduler goes by, with its reason. Times are in seconds."""

# Windows

FIRST_PER_HOST, MOST_PER_HOST = 6, 256
"""In each process: as many as a browser opens, and as many as img2dataset would send. --thread_count sets the most."""
LEAST_GAIN, GAIN_DOWN, GAIN_UP = 0.15, 0.5, 2.5
"""A success gains one place at first, so a window doubles with each round trip. At the least, an eighth is refused.

The gain rises faster than it falls, so that refusals which come at random cannot wear a window down.
"""
ROUND, STILL = 3, 1.3
"""The gain is set anew after so many refusals and half a window's worth. A smaller change than this is no movement."""
SMALL_WINDOW = 4.0
"""Below this size a window moves by shares of itself, and one process at a time has its host."""
HOLD_SECONDS, HANDOVER = 3.0, 0.15
"""How long a process keeps such a host, and the pause after it, in which every other process has a tick."""
LONGEST_GAP, MOST_GAPS = 2.0, 4
"""A window under one place spaces its requests out, by at most this, and a row's tries by fewer than so many gaps."""
FAR_APART, FLAKY_GAIN, MOST_GAIN = 1.5, 6.0, 2.0
"""Refusals of requests so far apart are hardly due to load. Their share, times this, is gained by each success."""
FIRST_TURN, SHORTEST_TURN = 0.25, 0.01
"""How long a request is taken to last before its host has answered one, and at the least."""
SMOOTHING = 0.05
"""The weight of the newest value in a running mean, which thus remembers about twenty."""
UNDER_WAY = 0.25
"""A body that has flowed for this long counts as a success, so that large files open the windows at once."""
STRAIN, STRAIN_LOSS = 0.25, 0.5
"""A reply that takes this share of a time limit, and twice as long as it has, was in a queue. It loses some place."""
LEASE = 15.0
"""A host keeps its place in the shared memory for this long after its last refusal, which outlasts a rest."""

# Doubt

FIRST_BACKOFF, MOST_DOUBLINGS = 0.5, 4
"""A refusal is judged after a wait that doubles with each retry. The requests beside it have ended by then."""
NEGLIGIBLE, MOST_TRIES = 1e-7, 30
"""A failure is final once the chance that our load caused all of a row's is below this, or after so many tries."""
LONE_TRIES = 8
"""A host that forbids so many URLs that are sent alone, and has served none, forbids them all."""
CLUSTERING = 0.7
"""Refusals come in waves, so each counts for only so much of an independent one."""
PRESUMPTION_LEFT = 0.8
"""Refusals are presumed to be due to our load. Twenty second tries that fail leave nothing of that."""
SUSPICION = 0.03
"""Each further refusal of a URL adds so much to the odds that it is bad, even where no other has proved to be."""
LITTLE_BLAME, MOST_BLAME = 0.15, 0.5
"""Below the first, a host's refusals surely belong to its URLs. Above the second, they probably do not."""
CROWDED = 0.2
"""When a larger share than this is refused, even a timeout or a 5xx is in doubt, whatever --retries says."""
SHORTEST_POLL, LONGEST_POLL = 0.1, 2.0
"""A refusal that cannot be judged yet is looked at again, less often as it ages, since there may be many."""

# Rest

SHORT_STREAK, STREAK = 4, 16
"""Refusals in a row after which trials are mixed in, and that stop a host's rows even before the trial is refused."""
WAIT_GROWTH = 0.25
"""The next wait is this share of the time waited so far, so at most that share is lost when the trouble ends."""
SHORTEST_REST, LONGEST_REST = 0.25, 10.0
"""A host that is gone fails its waiting rows at each trial, so the longest is also how long a shard is held up."""
TRIAL_SHARE = 0.3
"""Of a refusing host's requests. They come at random, or each might take the one place that a rate limit leaves."""
NEW_HOST_PATIENCE, MINOR_HOST_PATIENCE = 5.0, 120.0
"""Lists are full of hosts that never serve. Among millions some are always resting, which would hold every shard."""
MINOR_SHARE, MINOR_ROWS = 0.005, 50
"""A host is minor if it has less than this share of all rows, and fewer than so many are waiting for it."""
NOTABLE_REST = 3.0
"""The user is told of a rest that lasts longer than this, and a Retry-After that does is kept for later runs."""

# The link and the machine

FIRST_PER_MACHINE, FIRST_PER_PROCESS = 32, 4
"""A thin link or a small router survives this many at once."""
LEAST_PER_MACHINE, LEAST_PER_PROCESS, MOST_PER_PROCESS = 16, 2, 4096
"""The window narrows no further, and one event loop cannot serve more."""
SILENT, SECOND_SYN, OVERDUE = 0.15, 0.85, 2.5
"""A connection may have been dropped; it was, since TCP has tried again; and it most likely needs no place."""
DROPPING = 0.1
"""If more connections than this get through late, a timeout says nothing of its host."""
STARVING_SPEED, AMPLE_SPEED = 30_000, 250_000
"""Bytes a second at which TCP begins to stall on a full link, and at which there is room for twice the transfers."""
LOAD_STEP, FEWEST_TRANSFERS = 1.4, 8
"""The link is judged whenever the transfers have changed by this factor, unless they are too few to fill one."""
RATE_MEMORY, FULL_SHARE = 0.5, 0.1
"""Bytes are averaged over so long, since servers send in bursts. On a full link, this share of transfers is slow."""
CLOCK_ON_FULL_LINK = 1 / 8
"""Time spent on a link that we have filled is not the server's slowness, but --total_timeout must still come."""
AMPLE_BODIES, AMPLE_LARGE_BODIES, AMPLE_BYTES = 48, 12, 8_000_000
"""So many bodies, or fewer that have so many bytes, keep the CPU busy through the gaps between replies."""
SHORT_OF_WORK, BACKLOG_LOSS = 0.25, 0.5
"""The window widens only below this share of an ample backlog. Each body beyond a whole one loses some place."""

# Outages

KNOWN_HOSTS, MANY_HOSTS = 6, 20
"""So many that have answered will hardly all die at once. If so many fail and none ever answered, the fault is ours."""
PROBE_GAP, PROBES_AT_ONCE = 0.5, 32
"""Most probes of known hosts are answered in this time. Most of those to the rest of the list may be silent."""
FIRST_REPLY_WAIT, LONGEST_FIRST_REPLY_WAIT = 2.0, 30.0
"""Before saying so we wait for another process's first reply, and longer while this one has requests out."""

# The queue

BATCH = 100
"""Rows that are dealt with before the event loop gets a turn. Only then do their lookups show that DNS is behind."""
READY_HOSTS, IDLE_HOSTS = 2048, 512
"""The hosts with rows, and those without, of which there is a record. One is far larger than a row."""
STUCK_SHARE, LOOK_AHEAD = 0.9, 1.0
"""If this share of a shard queues behind full hosts, the next would too. It is opened after so long all the same."""
SHARDS_AHEAD = 4
"""Once so many shards' rows queue, the list is taken to have no other host. More are opened only if nothing starts."""
