; Runs a plan's steps from one loop. table.py writes the table, and says what it holds.

%Header = type { i64, i64, i64 }    ; a record's words, patches and calls
%Patch = type { i64, i64, i64 }     ; where in the words, which slot to add, and how many bytes wide

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare ptr @PyBytes_AsString(ptr)
declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)

define internal void @patch(ptr %words, ptr %patch_at, ptr %slots, i64 %stream) nounwind {
entry:
  %patch = load %Patch, ptr %patch_at
  %offset = extractvalue %Patch %patch, 0
  %slot = extractvalue %Patch %patch, 1
  %width = extractvalue %Patch %patch, 2
  %place = getelementptr i8, ptr %words, i64 %offset
  %is_given = icmp sge i64 %slot, 0
  br i1 %is_given, label %given, label %own
given:
  %slot_at = getelementptr i64, ptr %slots, i64 %slot
  %loaded = load i64, ptr %slot_at, align 1
  br label %add
own:
  %is_stream = icmp eq i64 %slot, -2
  %start = ptrtoint ptr %words to i64
  %special = select i1 %is_stream, i64 %stream, i64 %start
  br label %add
add:
  %value = phi i64 [ %loaded, %given ], [ %special, %own ]
  %is_wide = icmp eq i64 %width, 8
  br i1 %is_wide, label %wide, label %narrow
wide:
  %old = load i64, ptr %place
  %new = add i64 %old, %value
  store i64 %new, ptr %place
  ret void
narrow:
  %half = trunc i64 %value to i32
  store i32 %half, ptr %place
  ret void
}

; A call is a function and 15 words. One that takes fewer, or narrower ones, ignores the rest.
define internal i32 @call(ptr %call_at) nounwind {
  %function = load ptr, ptr %call_at
  %words = load [16 x i64], ptr %call_at
  %w1 = extractvalue [16 x i64] %words, 1
  %w2 = extractvalue [16 x i64] %words, 2
  %w3 = extractvalue [16 x i64] %words, 3
  %w4 = extractvalue [16 x i64] %words, 4
  %w5 = extractvalue [16 x i64] %words, 5
  %w6 = extractvalue [16 x i64] %words, 6
  %w7 = extractvalue [16 x i64] %words, 7
  %w8 = extractvalue [16 x i64] %words, 8
  %w9 = extractvalue [16 x i64] %words, 9
  %w10 = extractvalue [16 x i64] %words, 10
  %w11 = extractvalue [16 x i64] %words, 11
  %w12 = extractvalue [16 x i64] %words, 12
  %w13 = extractvalue [16 x i64] %words, 13
  %w14 = extractvalue [16 x i64] %words, 14
  %w15 = extractvalue [16 x i64] %words, 15
  %status = call i32 %function(i64 %w1, i64 %w2, i64 %w3, i64 %w4, i64 %w5, i64 %w6, i64 %w7, i64 %w8,
                               i64 %w9, i64 %w10, i64 %w11, i64 %w12, i64 %w13, i64 %w14, i64 %w15)
  ret i32 %status
}

define i32 @skip_if_same(i64 %a, i64 %b) nounwind {
  %is_same = icmp eq i64 %a, %b
  %status = sext i1 %is_same to i32
  ret i32 %status
}

define i32 @stop_if_set(ptr %word_at) nounwind {
  %word = load i64, ptr %word_at
  %is_set = icmp ne i64 %word, 0
  %status = zext i1 %is_set to i32
  ret i32 %status
}

; From the record `from` on. A status of -1 skips the rest of its record.
; Gives 0; or the first other status, with its record's number in the upper half.
define internal i64 @run_records(ptr %table, ptr %slots, i64 %stream, i64 %from) nounwind {
entry:
  %records = load i64, ptr %table
  %most_at = getelementptr i64, ptr %table, i64 1
  %most = load i64, ptr %most_at
  %first = getelementptr i64, ptr %table, i64 2
  %words = alloca i64, i64 %most, align 128   ; each caller's own, so that threads can share a table
  br label %record
record:
  %number = phi i64 [ 0, %entry ], [ %next_number, %read ], [ %next_number, %calling ],
                    [ %next_number, %invoke ]
  %header_at = phi ptr [ %first, %entry ], [ %end, %read ], [ %end, %calling ], [ %end, %invoke ]
  %finished = icmp eq i64 %number, %records
  br i1 %finished, label %done, label %read
read:
  %next_number = add i64 %number, 1
  %header = load %Header, ptr %header_at
  %count = extractvalue %Header %header, 0
  %patches = extractvalue %Header %header, 1
  %calls = extractvalue %Header %header, 2
  %template = getelementptr %Header, ptr %header_at, i64 1
  %first_patch = getelementptr i64, ptr %template, i64 %count
  %end = getelementptr %Patch, ptr %first_patch, i64 %patches
  %is_due = icmp uge i64 %number, %from
  br i1 %is_due, label %copy, label %record
copy:
  %bytes = mul i64 %count, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %words, ptr %template, i64 %bytes, i1 false)
  %all_calls = mul i64 %calls, 16
  %calls_start = sub i64 %count, %all_calls
  br label %patching
patching:
  %patch_at = phi ptr [ %first_patch, %copy ], [ %next_patch, %apply ]
  %patched = icmp eq ptr %patch_at, %end
  br i1 %patched, label %calling, label %apply
apply:
  call void @patch(ptr %words, ptr %patch_at, ptr %slots, i64 %stream)
  %next_patch = getelementptr %Patch, ptr %patch_at, i64 1
  br label %patching
calling:
  %word = phi i64 [ %calls_start, %patching ], [ %next_word, %invoke ]
  %called = icmp eq i64 %word, %count
  br i1 %called, label %record, label %invoke
invoke:
  %next_word = add i64 %word, 16
  %call_at = getelementptr i64, ptr %words, i64 %word
  %status = call i32 @call(ptr %call_at)
  switch i32 %status, label %failed [ i32 0, label %calling
                                      i32 -1, label %record ]
failed:
  %low = zext i32 %status to i64
  %high = shl i64 %number, 32
  %report = or i64 %high, %low
  ret i64 %report
done:
  ret i64 0
}

; A whole table. With a status of -2, a step on the CPU asks for a team of threads: see pool.ll.
define i64 @run_table(ptr %table, ptr %slots, i64 %stream) nounwind {
entry:
  %report = call i64 @run_records(ptr %table, ptr %slots, i64 %stream, i64 0)
  %status = trunc i64 %report to i32
  %asks = icmp eq i32 %status, -2
  br i1 %asks, label %resume, label %done
resume:
  %record = lshr i64 %report, 32
  %later = call i64 @run_with_team(ptr %table, ptr %slots, i64 %stream, i64 %record)
  ret i64 %later
done:
  ret i64 %report
}

; The same as a Python method of the table's bytes. It takes the slots' bytes and the stream.
define ptr @launch(ptr %table_bytes, ptr %arguments, i64 %count) nounwind {
  %both = load [2 x ptr], ptr %arguments
  %slot_bytes = extractvalue [2 x ptr] %both, 0
  %handle = extractvalue [2 x ptr] %both, 1
  %table = call ptr @PyBytes_AsString(ptr %table_bytes)
  %slots = call ptr @PyBytes_AsString(ptr %slot_bytes)
  %stream = call i64 @PyLong_AsUnsignedLongLongMask(ptr %handle)
  %thread = call ptr @PyEval_SaveThread()
  %report = call i64 @run_table(ptr %table, ptr %slots, i64 %stream)
  call void @PyEval_RestoreThread(ptr %thread)
  %result = call ptr @PyLong_FromLongLong(i64 %report)
  ret ptr %result
}
