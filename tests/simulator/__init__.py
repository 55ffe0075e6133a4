"""A seeded simulation of devices, links and failures, around the real planners and balancer.

The jobs' plans, the scheduler, the balancer and the estimates of link speeds are the product's own
code. What lies under a workspace is modelled: memory, transfers, relays and kernels.
"""
