"""A stand-in for the `spaces` package on ZeroGPU: a GPU function runs in a forked child, behind pickle."""

import multiprocessing
import os
import pickle


def GPU(duration):
    def decorate(generator):
        def child(connection):
            for step in generator(*pickle.loads(connection.recv_bytes())):
                connection.send_bytes(pickle.dumps(step))
            connection.send_bytes(b"")

        def call(*arguments):
            with open(os.environ["FORKED_CALLS"], "a") as log:  # noqa: PTH123
                print(arguments[0], duration(*arguments), file=log)
            ours, theirs = multiprocessing.Pipe()
            worker = multiprocessing.get_context("fork").Process(target=child, args=(theirs,))
            worker.start()
            theirs.close()
            try:
                ours.send_bytes(pickle.dumps(arguments))
                yield from map(pickle.loads, iter(ours.recv_bytes, b""))
            finally:
                worker.kill()

        return call

    return decorate
