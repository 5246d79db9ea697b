"""Ray and Spark only place batches of shards. Wherever a batch lands, the same supervisor runs it."""
