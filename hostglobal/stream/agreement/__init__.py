"""How hosts agree on each step, so that none enters a collective that the others will not.

The rule is that no host gets a step until every host has a matching one. Hosts compare their steps
in the background, through the key-value *store* of JAX's coordinator. They cannot use the devices
for this, since a collective on a background thread can deadlock with one on the main thread.

**One round.** Say that hosts A, B and C have agreed on steps 0 to 9, and have been reading ahead.

1. A has steps 10 to 12 ready. It writes a *report* on them to the store: for each step, a digest of
   the batch's shapes and dtypes, and now and then digests of its values.
2. A adds 1 to the round's counter. That gives 1 of 3, so A waits for the round's *verdict*.
3. B has only steps 10 and 11. It reports those, counts 2 of 3, and waits too.
4. C reports steps 10 to 13, and counts 3 of 3. As the last to *arrive*, it reads all the reports,
   judges the steps that every host has, and writes the verdict: "deliver, deliver".
5. All three follow that verdict, and release steps 10 and 11. The next round starts at step 12.

No host leads, and a host waits only for the verdict's key, however many peers it has.

**When something is wrong,** the verdict has an *ending*, which every host raises at the same step.

- B's step 11 has another shape. The verdict delivers step 10, and asks for *details* of the next.
  The round after that has them, and ends the stream with a table of who has which shape.
- B's loader raised, or ran out of batches. B reports that in place of a batch.
- B closes its stream. It writes an ending as the verdict, without waiting to be the last.
- B is stuck or dead, so the counter never reaches 3. A or C times out, and writes an ending that
  names B. If B does arrive later, it finds that ending, and raises it too.

So several hosts may try to write one verdict. The store keeps the first, and all follow that one.

**The modules,** in an order to read them in:

    reports     what hosts send: reports and verdicts, as plain data
    member      one host's side of the rounds above; the stream calls this
    rounds      the keys and the counter, which carry any text as a report or a verdict
    verdict     the rules: a pure function from the reports to the verdict
    messages    the words of each ending
    signature   what is compared at every step: the tree, shapes, dtypes and shardings
    contents    what is compared at some steps: digests of values
    variety     whether a leaf's values tell one example from another
    channel     how a stream finds the same stream on the other hosts
    meetings    the same rounds, for work other than steps, such as committing `Results`
    roster      which machine each host is, and whether any has restarted
    heartbeats  which hosts are late only because they wait for a wave that is being built
    store       the calls to the coordinator
"""
