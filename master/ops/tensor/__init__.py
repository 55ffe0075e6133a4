"""The kernels of convolutions and networks: each function gives the launches for one operation.

They work on views of buffers. Nothing here touches OpenCL or a socket.
"""
