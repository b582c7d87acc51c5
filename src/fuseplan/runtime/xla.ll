; The handler of XLA's foreign function interface. It runs a table of steps on XLA's buffers and
; stream, and never enters Python. The first types are those of xla/ffi/api/c_api.h, as far as they
; are read; each begins with its size and a list of extensions. xla.py mirrors %Entry and %Job.

%Version = type { i64, ptr, i32, i32 }
%Api = type { i64, ptr, %Version, ptr, [18 x ptr] }
%Buffers = type { i64, ptr, i64, ptr, ptr }              ; 2: their count; 4: their addresses
%Buffer = type { i64, ptr, i32, ptr }                    ; 3: its data
%Attributes = type { i64, ptr, i64, ptr, ptr, ptr }      ; 5: their addresses
%Frame = type { i64, ptr, ptr, ptr, i32, %Buffers, %Buffers, %Attributes }
%Extension = type { i64, i32, ptr, ptr }                 ; 1: its type; 3: a handler's metadata
%Query = type { i64, ptr, ptr, i64 }                     ; 2: the call's context; 3: the answer
%Error = type { i64, ptr, ptr, i32 }                     ; a message and a code

%Entry = type { ptr, i64, i64, ptr }                     ; the next, a key, a count of jobs, and those
%Job = type {
  ptr, ptr, i64,        ; 0: the table; 1: the slots, but for those that a call fills; 2: their count
  i64, i64,             ; 3: the workspace's slot; 4: the bytes of scratch space before the workspace
  i64,                  ; 5: the slot for a fault of the call's own, or 0
  ptr, ptr, ptr,        ; 6: the CPU's pool, or null; 7: cuCtxSetCurrent; 8: the GPU's context
  ptr                   ; 9: the message for a failure, as a format of two numbers
}

@entries = global [256 x ptr] zeroinitializer            ; lists, by the low byte of their keys
@version = global [2 x i32] zeroinitializer
@unknown = private constant [85 x i8] c"fuseplan has no plan for this call. Trace the function in this process, for this GPU\00"
@unaligned = private constant [63 x i8] c"fuseplan takes arrays aligned to 16 bytes. Pass a copy of each\00"

declare i64 @run_table(ptr, ptr, i64)
declare i32 @snprintf(ptr, i64, ptr, ...)
declare ptr @memcpy(ptr, ptr, i64)

define internal ptr @api_function(ptr %frame, i64 %number) nounwind {
  %api_at = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api_at
  %function_at = getelementptr %Api, ptr %api, i32 0, i32 4, i64 %number
  %function = load ptr, ptr %function_at
  ret ptr %function
}

define internal ptr @error(ptr %frame, ptr %message) nounwind {
  %arguments = alloca %Error
  %fields = insertvalue %Error { i64 32, ptr null, ptr null, i32 9 }, ptr %message, 2
  store %Error %fields, ptr %arguments                   ; 9 is FAILED_PRECONDITION
  %create = call ptr @api_function(ptr %frame, i64 0)
  %error = call ptr %create(ptr %arguments)
  ret ptr %error
}

; Calls XLA_FFI_Stream_Get (4) or XLA_FFI_DeviceOrdinal_Get (17), and gives its error.
define internal ptr @ask(ptr %frame, i64 %number, ptr %query) nounwind {
  %context_at = getelementptr %Frame, ptr %frame, i32 0, i32 3
  %context = load ptr, ptr %context_at
  %fields = insertvalue %Query { i64 32, ptr null, ptr null, i64 0 }, ptr %context, 2
  store %Query %fields, ptr %query
  %function = call ptr @api_function(ptr %frame, i64 %number)
  %error = call ptr %function(ptr %query)
  ret ptr %error
}

; The entry whose key is the call's one attribute, or null.
define internal ptr @find(ptr %frame) nounwind {
entry:
  %attributes_at = getelementptr %Frame, ptr %frame, i32 0, i32 7, i32 5
  %attributes = load ptr, ptr %attributes_at
  %scalar = load ptr, ptr %attributes
  %value_at = getelementptr { i32, ptr }, ptr %scalar, i32 0, i32 1
  %value = load ptr, ptr %value_at
  %key = load i64, ptr %value
  %list = and i64 %key, 255
  %head = getelementptr ptr, ptr @entries, i64 %list
  br label %follow
follow:
  %link = phi ptr [ %head, %entry ], [ %next, %compare ]
  %next = load atomic ptr, ptr %link acquire, align 8
  %has_ended = icmp eq ptr %next, null
  br i1 %has_ended, label %done, label %compare
compare:
  %its_key_at = getelementptr %Entry, ptr %next, i32 0, i32 1
  %its_key = load i64, ptr %its_key_at
  %matches = icmp eq i64 %its_key, %key
  br i1 %matches, label %done, label %follow
done:
  ret ptr %next
}

; Writes the addresses of the first buffers, and gives all their bits.
define internal i64 @addresses(ptr %buffers, i64 %count, ptr %slots) nounwind {
entry:
  br label %check
check:
  %index = phi i64 [ 0, %entry ], [ %next, %copy ]
  %bits = phi i64 [ 0, %entry ], [ %more_bits, %copy ]
  %finished = icmp eq i64 %index, %count
  br i1 %finished, label %done, label %copy
copy:
  %next = add i64 %index, 1
  %address = call i64 @data_of(ptr %buffers, i64 %index)
  %slot = getelementptr i64, ptr %slots, i64 %index
  store i64 %address, ptr %slot
  %more_bits = or i64 %bits, %address
  br label %check
done:
  ret i64 %bits
}

define internal i64 @data_of(ptr %buffers, i64 %index) nounwind {
  %buffer_at = getelementptr ptr, ptr %buffers, i64 %index
  %buffer = load ptr, ptr %buffer_at
  %data_at = getelementptr %Buffer, ptr %buffer, i32 0, i32 3
  %data = load i64, ptr %data_at
  ret i64 %data
}

; The call's last result is its scratch space and its workspace.
define internal ptr @run_job(ptr %frame, ptr %job_at) nounwind {
entry:
  %query = alloca %Query
  %caller = alloca { ptr, i64, ptr }
  %fault = alloca [3 x i64]
  %message = alloca [1024 x i8]
  %job = load %Job, ptr %job_at
  %template = extractvalue %Job %job, 1
  %count = extractvalue %Job %job, 2
  %slots = alloca i64, i64 %count
  %bytes = mul i64 %count, 8
  %copied = call ptr @memcpy(ptr %slots, ptr %template, i64 %bytes)
  store [3 x i64] zeroinitializer, ptr %fault

  %inputs_at = getelementptr %Frame, ptr %frame, i32 0, i32 5
  %inputs = load %Buffers, ptr %inputs_at
  %input_count = extractvalue %Buffers %inputs, 2
  %input_buffers = extractvalue %Buffers %inputs, 4
  %input_bits = call i64 @addresses(ptr %input_buffers, i64 %input_count, ptr %slots)
  %results_at = getelementptr %Frame, ptr %frame, i32 0, i32 6
  %results = load %Buffers, ptr %results_at
  %result_count = extractvalue %Buffers %results, 2
  %result_buffers = extractvalue %Buffers %results, 4
  %output_count = sub i64 %result_count, 1
  %output_slots = getelementptr i64, ptr %slots, i64 %input_count
  %output_bits = call i64 @addresses(ptr %result_buffers, i64 %output_count, ptr %output_slots)

  %memory = call i64 @data_of(ptr %result_buffers, i64 %output_count)
  %past = add i64 %memory, 255
  %scratch = and i64 %past, -256
  %scratch_size = extractvalue %Job %job, 4
  %workspace = add i64 %scratch, %scratch_size
  %workspace_slot = extractvalue %Job %job, 3
  %workspace_at = getelementptr i64, ptr %slots, i64 %workspace_slot
  store i64 %workspace, ptr %workspace_at

  %bits = or i64 %input_bits, %output_bits
  %low_bits = and i64 %bits, 15
  %is_aligned = icmp eq i64 %low_bits, 0
  br i1 %is_aligned, label %place, label %refuse
refuse:
  %refusal = call ptr @error(ptr %frame, ptr @unaligned)
  ret ptr %refusal
place:
  %pool = extractvalue %Job %job, 6
  %is_gpu = icmp eq ptr %pool, null
  br i1 %is_gpu, label %gpu, label %cpu
gpu:
  %unanswered = call ptr @ask(ptr %frame, i64 4, ptr %query)
  %has_stream = icmp eq ptr %unanswered, null
  br i1 %has_stream, label %activate, label %pass_on
pass_on:
  ret ptr %unanswered
activate:
  %stream_at = getelementptr %Query, ptr %query, i32 0, i32 3
  %gpu_stream = load i64, ptr %stream_at
  %set_current = extractvalue %Job %job, 7
  %context = extractvalue %Job %job, 8
  %seen_by_the_launch = call i32 %set_current(ptr %context)
  br label %run
cpu:
  %with_pool = insertvalue { ptr, i64, ptr } zeroinitializer, ptr %pool, 0
  %with_scratch = insertvalue { ptr, i64, ptr } %with_pool, i64 %scratch, 1
  store { ptr, i64, ptr } %with_scratch, ptr %caller
  %cpu_stream = ptrtoint ptr %caller to i64
  %fault_slot = extractvalue %Job %job, 5
  %checks_indices = icmp ne i64 %fault_slot, 0
  br i1 %checks_indices, label %watch, label %run
watch:
  %fault_at = getelementptr i64, ptr %slots, i64 %fault_slot
  store ptr %fault, ptr %fault_at
  br label %run
run:
  %stream = phi i64 [ %gpu_stream, %activate ], [ %cpu_stream, %cpu ], [ %cpu_stream, %watch ]
  %table = extractvalue %Job %job, 0
  %report = call i64 @run_table(ptr %table, ptr %slots, i64 %stream)
  %is_well = icmp eq i64 %report, 0
  br i1 %is_well, label %done, label %failed
done:
  ret ptr null
failed:
  %reported = load [3 x i64], ptr %fault                 ; see faults.py
  %index = extractvalue [3 x i64] %reported, 0
  %signed_size = extractvalue [3 x i64] %reported, 1
  %sign = ashr i64 %signed_size, 63
  %size = xor i64 %signed_size, %sign
  %status = and i64 %report, 4294967295
  %first = select i1 %is_gpu, i64 %status, i64 %index
  %format = extractvalue %Job %job, 9
  %length = call i32 (ptr, i64, ptr, ...) @snprintf(ptr %message, i64 1024, ptr %format,
                                                    i64 %first, i64 %size)
  %failure = call ptr @error(ptr %frame, ptr %message)
  ret ptr %failure
}

define ptr @handle(ptr %frame) nounwind {
entry:
  %query = alloca %Query
  %extension_at = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension_at
  %is_plain = icmp eq ptr %extension, null
  br i1 %is_plain, label %look_up, label %extended
extended:
  %type_at = getelementptr %Extension, ptr %extension, i32 0, i32 1
  %type = load i32, ptr %type_at
  %asks_for_metadata = icmp eq i32 %type, 1
  br i1 %asks_for_metadata, label %introduce, label %look_up
introduce:
  %metadata_at = getelementptr %Extension, ptr %extension, i32 0, i32 3
  %metadata = load ptr, ptr %metadata_at
  %numbers = load [2 x i32], ptr @version
  %told = insertvalue { i64, ptr, [2 x i32], i32 } { i64 24, ptr null, [2 x i32] zeroinitializer, i32 0 },
                      [2 x i32] %numbers, 2              ; its version, and then no traits
  %version_at = getelementptr i64, ptr %metadata, i64 1
  store { i64, ptr, [2 x i32], i32 } %told, ptr %version_at
  ret ptr null
look_up:
  %found = call ptr @find(ptr %frame)
  %is_unknown = icmp eq ptr %found, null
  br i1 %is_unknown, label %refuse, label %choose
choose:
  %fields = load %Entry, ptr %found
  %count = extractvalue %Entry %fields, 2
  %jobs = extractvalue %Entry %fields, 3
  %is_single = icmp eq i64 %count, 1
  br i1 %is_single, label %pick, label %by_device
by_device:
  %unanswered = call ptr @ask(ptr %frame, i64 17, ptr %query)
  %ordinal_at = getelementptr %Query, ptr %query, i32 0, i32 3
  %narrow = load i32, ptr %ordinal_at
  %ordinal = zext i32 %narrow to i64
  %is_answered = icmp eq ptr %unanswered, null
  br i1 %is_answered, label %bound, label %pass_on
pass_on:
  ret ptr %unanswered
bound:
  %is_listed = icmp ult i64 %ordinal, %count
  br i1 %is_listed, label %pick, label %refuse
pick:
  %number = phi i64 [ 0, %choose ], [ %ordinal, %bound ]
  %job_at = getelementptr ptr, ptr %jobs, i64 %number
  %job = load ptr, ptr %job_at
  %is_missing = icmp eq ptr %job, null
  br i1 %is_missing, label %refuse, label %run
run:
  %error = call ptr @run_job(ptr %frame, ptr %job)
  ret ptr %error
refuse:
  %refusal = call ptr @error(ptr %frame, ptr @unknown)
  ret ptr %refusal
}
