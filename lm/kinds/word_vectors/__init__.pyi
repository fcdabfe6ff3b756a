from .problem import WordEmbedding as WordEmbedding
