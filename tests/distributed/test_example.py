import unittest

from examples import sharded_embedding
from tests.distributed.launch import on_ranks


class ExampleTest(unittest.TestCase):
    @on_ranks
    def test_the_example_matches_its_dense_table(self):
        try:
            sharded_embedding.main()
        except SystemExit as complaint:
            self.fail(complaint)
