"""Command lines that several files run."""

CONV = (
    "conv -input 8,64,128,128 -filter 32,64,3,3 -bias 1,32,1,1"
    " -data_type 1 -data_format 1 -graph_index 4 -engine_index 2"
)
MATMUL = (
    "matmul -a 1,8,16 -b 1,16,32 -bias 1,1,32"
    " -data_type 1 -data_format 1 -engine_index 4 -graph_index 102"
)
SIZES = {
    "conv": "-input 2,16,20,21 -filter 24,16,3,3",
    "matmul": "-a 2,70,40 -b 2,40,24",
    "pool": "-input 2,16,20,21",
}
