"""An LLVM module that hashes chunks of memory, about as fast as they can be read.

It is the NH hash of UMAC. Each pair of 32-bit words, with a random key word added to each, is
multiplied, and the 64-bit products are summed. Whatever a change to a chunk is, at most one key in
2^32 leaves that sum the same. Each chunk gets two sums, under keys that are a block apart.

    digest(table)    the slots are: threads, chunks, their count, the key, the sums

A chunk is an address and a length in bytes.
"""

from tuner.codegen.llvm_module import FORK, OPENMP_DECLARATIONS

BLOCK_BYTES = 64

_PIECE = """\
define internal void @piece(ptr %table, i64 %thread, i64 %piece, i64 %pieces) nounwind {
entry:
  %padded = alloca <16 x i32>, align 64
  %slots = load {i64, ptr, i64, ptr, ptr}, ptr %table
  %chunks = extractvalue {i64, ptr, i64, ptr, ptr} %slots, 1
  %count = extractvalue {i64, ptr, i64, ptr, ptr} %slots, 2
  %key = extractvalue {i64, ptr, i64, ptr, ptr} %slots, 3
  %sums = extractvalue {i64, ptr, i64, ptr, ptr} %slots, 4
  %before = mul i64 %count, %piece
  %after = add i64 %before, %count
  %first = udiv i64 %before, %pieces
  %last = udiv i64 %after, %pieces
  br label %next_chunk
next_chunk:
  %number = phi i64 [%first, %entry], [%following, %store]
  %is_left = icmp ult i64 %number, %last
  br i1 %is_left, label %chunk, label %end
chunk:
  %chunk_at = getelementptr {ptr, i64}, ptr %chunks, i64 %number
  %span = load {ptr, i64}, ptr %chunk_at
  %start = extractvalue {ptr, i64} %span, 0
  %bytes = extractvalue {ptr, i64} %span, 1
  br label %next_block
next_block:
  %done = phi i64 [0, %chunk], [%further, %block]
  %one = phi <8 x i64> [zeroinitializer, %chunk], [%one.next, %block]
  %two = phi <8 x i64> [zeroinitializer, %chunk], [%two.next, %block]
  %at = getelementptr i8, ptr %start, i64 %done
  %left = sub i64 %bytes, %done
  %is_short = icmp ult i64 %left, 64
  br i1 %is_short, label %pad, label %block
pad:
  store <16 x i32> zeroinitializer, ptr %padded
  call void @llvm.memcpy.p0.p0.i64(ptr %padded, ptr %at, i64 %left, i1 false)
  br label %block
block:
  %source = phi ptr [%at, %next_block], [%padded, %pad]
  %words = load <16 x i32>, ptr %source, align 1
  %ahead = getelementptr i8, ptr %at, i64 4096
  call void @llvm.prefetch.p0(ptr %ahead, i32 0, i32 3, i32 1)
  %one.key_at = getelementptr i8, ptr %key, i64 %done
  %two.key_at = getelementptr i8, ptr %one.key_at, i64 64
SUMS
  %further = add i64 %done, 64
  %goes_on = icmp ult i64 %further, %bytes
  br i1 %goes_on, label %next_block, label %store
store:
  %one.sum = call i64 @llvm.vector.reduce.add.v8i64(<8 x i64> %one.next)
  %two.sum = call i64 @llvm.vector.reduce.add.v8i64(<8 x i64> %two.next)
  %one.at = getelementptr [2 x i64], ptr %sums, i64 %number, i64 0
  %two.at = getelementptr [2 x i64], ptr %sums, i64 %number, i64 1
  store i64 %one.sum, ptr %one.at
  store i64 %two.sum, ptr %two.at
  %following = add i64 %number, 1
  br label %next_chunk
end:
  ret void
}
declare i64 @llvm.vector.reduce.add.v8i64(<8 x i64>)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
"""

_SUM = """\
  %{0}.key = load <16 x i32>, ptr %{0}.key_at, align 4
  %{0}.keyed = add <16 x i32> %words, %{0}.key
  %{0}.pairs = bitcast <16 x i32> %{0}.keyed to <8 x i64>
  %{0}.low = and <8 x i64> %{0}.pairs, splat (i64 4294967295)
  %{0}.high = lshr <8 x i64> %{0}.pairs, splat (i64 32)
  %{0}.products = mul <8 x i64> %{0}.low, %{0}.high
  %{0}.next = add <8 x i64> %{0}, %{0}.products
"""


def print_digest(parallel: bool) -> str:
    """Return the module's text. Without `parallel` it needs no OpenMP runtime."""
    piece = _PIECE.replace("SUMS\n", _SUM.format("one") + _SUM.format("two"))
    call = "fork(ptr @piece, ptr %table)" if parallel else "piece(ptr %table, i64 0, i64 0, i64 1)"
    entry = f"define void @digest(ptr %table) nounwind {{\n  call void @{call}\n  ret void\n}}"
    return "\n".join([piece, entry, *([FORK, *OPENMP_DECLARATIONS] if parallel else [])])
