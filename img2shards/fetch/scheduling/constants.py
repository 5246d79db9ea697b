"""Every number that the scheduler goes by, with its reason. Times are in seconds."""

# Windows

FIRST_PER_HOST = 6
"""As many connections as a browser opens."""
MOST_PER_HOST = 256
"""In each process, unless --thread_count gives another number. It is what img2dataset would send."""
FIRST_GAIN = 1.0
"""The places that a success gains, against one that a refusal loses. A window then doubles with each round trip."""
HOST_GAINS = 0.12, 3.0
"""The least, at which a tenth of the requests are refused, and the most, which opens a host that refuses at random."""
LINK_GAINS = 0.4, 1.0
"""The least keeps the window open while a list's dead hosts still look like dropped connections."""
FRESH_GAIN = 0.4
"""The least after a pause. The first gain would waste many requests if the limit has not moved."""
CROWDED_OUT_GAIN = 0.2
"""The most for a process that has had to yield a narrow host to the others."""
ROUND_REFUSALS = 3
"""The gain is set anew after this many refusals and half a window's worth, which could have moved the window far."""
IN_USE = 0.9
"""Refusals that all come while less than this share of the window is in use show no limit."""
OVERLOADED = 0.45
"""When no more than this share is answered the gain always fades, or a high one could keep itself up."""
FAR = 2.0
"""A window that changes by this factor in a round is at no limit."""
CLEAR_RUN = 4.0
"""Nor is one that has gained this many places with no refusal, since at a limit every place gained is lost."""
FADING = 0.3
"""What is left of the gain after a round at a limit. One round of movement makes up for two of these."""
SMALL_WINDOW = 4.0
"""A window moves by whole places above this size, and by shares of itself below."""
TAKE_TURNS_BELOW = 2.0
"""Processes whose window on a host is smaller than this share one place, since each cannot have less than one."""
LONGEST_GAP = 2.0
"""A window under one place spaces its requests out, by at most this. A host that takes even fewer gets rests."""
FIRST_TURN, SHORTEST_TURN = 0.25, 0.01
"""How long a request is taken to last before its host has answered one, and at the least."""
SMOOTHING = 0.05
"""The weight of the newest value in a running mean, which thus remembers about twenty."""
UNDER_WAY = 0.25
"""A body that has flowed for this long counts as a success, so that large files open the windows at once."""
STRAIN = 0.25
"""A reply that takes this share of a time limit, and twice as long as it has, is in a queue that we have made."""
STRAIN_LOSS = 0.5
"""The places that such a reply loses: fewer than a refusal, since it did come."""

# Doubt

FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 8.0
"""A failure is judged after a wait that doubles with each retry. The requests beside it have ended by then."""
NEGLIGIBLE = 1e-7
"""A failure is final once the chance that our load caused all of a row's failures is below this."""
LITTLE_BLAME, MOST_BLAME = 0.15, 0.5
"""Below the first, a host's refusals surely belong to its URLs. Above the second, they probably do not."""
TRIES_ON_NARROW_HOST = 8
"""On a host that takes very few requests, one of ours beside another is refused time and again."""
MOST_TRIES = 20
"""Whatever that chance, so that every run ends."""
MOST_EXCUSES = 10
"""Failures of one row that are put down to our own faults, for the same reason."""
CROWDED = 0.75
"""When a smaller share than this is answered, each failure is tried once more, even with --retries 0."""
SHORTEST_POLL, LONGEST_POLL = 0.1, 2.0
"""A failure that cannot be judged yet is looked at again, less often as it ages, since there may be many."""
SHARE_EVERY = 0.2
"""How often a process tells the others what a host is doing, and reads what they have told."""

FRESH_NOTE = 1.0
"""A note that is older than this no longer says what the others are doing now."""

# Rest

STREAK = 16
"""Refusals in a row that stop a host's rows. If half of its URLs are bad, that is one chance in 65,000."""
SHORT_STREAK = 4
"""Refusals in a row that speak of the whole host, and no longer of our pace or of single URLs."""
WAIT_GROWTH = 0.25
"""The next wait is this share of the time waited so far, so at most that share is lost when the trouble ends."""
SHORTEST_TRIAL_GAP, LONGEST_TRIAL_GAP = 0.25, 10.0
"""A host that is gone fails its waiting rows at each trial, so the longest gap is also how long a shard is held up."""
KNOWN_TRIALS = 0.25
"""The share of a resting host's trials that ask for a URL it has served, since all its waiting rows may be bad."""
NEW_HOST_PATIENCE = 5.0
"""For a host that has never served. Lists are full of dead ones."""
MINOR_HOST_PATIENCE = 120.0
"""Among millions of hosts some are always resting, and every shard would wait for one of them."""
MINOR_SHARE, MINOR_ROWS = 0.005, 50
"""A host is minor if it has less than this share of the rows, and of one usual shard is waiting for it."""
NOTABLE_REST = 3.0
"""The user is told of a rest that lasts longer than this, and a Retry-After that does is kept for later runs."""

# The link and the machine

FIRST_PER_MACHINE, FIRST_PER_PROCESS = 32, 4
"""A thin link or a small router survives this many at once."""
LEAST_PER_MACHINE, LEAST_PER_PROCESS = 16, 2
"""The process's window narrows no further."""
MOST_PER_PROCESS = 4096
"""One event loop cannot serve more."""
SILENT, SILENT_FACTOR = 0.1, 1.3
"""With no connection after this long, and this many times a new connection's usual wait for a reply, it is dropped."""
SECOND_SYN, LATE_LOSS = 1.0, 2.0
"""TCP tries again after this long. A connection that only then gets through was dropped, and loses more places."""
OVERDUE, OVERDUE_BEHIND_ROUTER = 1.3, 3.5
"""A silent request gives up its place after TCP's second try, or its third once some have got through late."""
LATE_SMOOTHING = 0.2
"""It keeps its place as far as such requests are answered after all. A few late replies must show a full router."""
STARVING_SPEED = 30_000
"""Bytes a second. TCP connections that get much less than this on a full link begin to stall for seconds."""
AMPLE_SPEED = 250_000
"""At this speed there is room for twice as many transfers, however full the link is."""
SETTLED_PACE = 0.5
"""The share of the gain once the CPU or the link has been full. Long bodies would otherwise keep overshooting."""
LOAD_STEP = 1.4
"""The link is judged again whenever the number of transfers has changed by this factor, which stands out from noise."""
FEWEST_TRANSFERS = 8
"""Fewer than this do not fill a link, however slow they are."""
RATE_MEMORY = 0.5
"""Servers send in bursts, so bytes are averaged over this long."""
FULL_SHARE = 0.25
"""The link is full if more transfers bring no more bytes, and this share of them is slow."""
CLOCK_ON_FULL_LINK = 1 / 8
"""Time spent on a link that we have filled is not the server's slowness, but --total_timeout must still come."""
AMPLE_BODIES, AMPLE_BYTES = 48, 8_000_000
"""A backlog of either keeps the CPU busy through the gaps between replies."""
SHORT_OF_WORK = 0.25
"""The window widens only while the backlog is under this share of an ample one."""
BACKLOG_LOSS = 0.5
"""The places lost for each body beyond an ample backlog. Replies come in waves, so a whole one would be too much."""

# Outages

KNOWN_HOSTS = 6
"""Hosts that have answered, and are probed first. They will hardly all die at once."""
PROBE_GAP = 0.5
"""Most probes are answered in this time, and then no other host need be troubled."""
PROBES_AT_ONCE = 32
"""To hosts from the rest of the list, most of which may be silent."""
MANY_HOSTS = 20
"""If this many fail and none has ever answered, the fault is ours."""
FIRST_REPLY_WAIT, LONGEST_FIRST_REPLY_WAIT = 2.0, 30.0
"""Before saying so we wait for another process's first reply, and longer while this one has requests out."""

# The queue

BATCH = 500
"""Rows that are dealt with before the event loop gets a turn."""
READY_HOSTS = 2048
"""Rows are sorted to their hosts only until this many are ready, since a host's record is far larger than a row's."""
IDLE_HOSTS = 1024
"""Hosts with no rows whose windows are remembered."""
STUCK_SHARE = 0.9
"""If this share of the last shard had to queue behind full hosts, the next shard would most likely only queue too."""
LOOK_AHEAD = 1.0
"""It is opened anyway after this long with room to spare, since the list may go on with other hosts."""
