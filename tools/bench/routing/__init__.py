"""The part `routing`: real routers before the same paced engines, compared by hits, TTFT and turns served."""
