"""Decide which row to request when, and whose fault a failure is, by five rules.

1. Windows (`window.py`, `hosts.py`). A request starts when its host, the link and the machine all have room. A window
   widens with each success, and narrows with each refusal as far as our load may be to blame for it. A machine's
   processes share the window of a host that refuses (`sharing.py`).
2. Doubt (`evidence.py`, `doubt.py`). A refusal counts against its row only if the host went on to answer a later
   request. The more often second tries have succeeded, the more often it must repeat before it is final.
3. Rest (`rest.py`). When several refusals come in a row, a trial asks for a URL that the host has served. A host that
   refuses that too, or that says Retry-After, is left alone but for single requests.
4. Our own network is a host too (`link.py`, `outage.py`). It has a window, and the run rests when nobody answers.
5. The machine counts what it holds (`link.py`): bodies that wait for the CPU take places in the same window.

A refusal is a failure that a host may give when it has had enough of us, and a success is any other answer, even a
404. A URL is sound if its host would serve it at a low load, and bad otherwise. A refusal is mended when a later try of
its row succeeds. A turn is the time that a request takes.

Start at `scheduler.py`, which joins the rules. `queue.py` picks the next row, `state.py` and `records.py` hold the
data, and `constants.py` has every number. Nothing here does I/O or reads a clock: events and the time go in, and
decisions come out. The event loop and the simulator in the tests are two drivers of this code.
"""
