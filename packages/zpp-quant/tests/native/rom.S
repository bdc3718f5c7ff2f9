// A 64 KiB boot ROM: from reset to 64-bit mode with AVX-512 on, a call to PROGRAM, and a stop.
#define ADDRESS(label) (0xf0000 + (label) - rom)

        .code16
rom:    mov $ADDRESS(pages), %eax
        mov %eax, %cr3
        mov $0x40620, %eax              // OSXSAVE, SSE and PAE.
        mov %eax, %cr4
        mov $0xc0000080, %ecx           // Long mode.
        rdmsr
        or $0x100, %eax
        wrmsr
        lgdtl %cs:(table - rom)
        mov $0x80000033, %eax           // Paging and protection.
        mov %eax, %cr0
        ljmpl $8, $ADDRESS(long)

        .code64
long:   xor %ecx, %ecx
        xor %edx, %edx
        mov $0xe7, %eax                 // The registers of x87, SSE, AVX and AVX-512.
        xsetbv
        // Bochs loads its image in one piece, but hands out memory in the order of first use.
        mov $PROGRAM, %eax
touch:  mov (%rax), %cl
        add $0x10000, %eax
        cmp $0x8000000, %eax
        jne touch
        mov $JOBS, %esp                 // The stack grows down from the jobs.
        mov $PROGRAM, %eax
        call *%rax
        xchg %bx, %bx                   // Bochs's breakpoint.
        hlt

        .balign 8
gdt:    .quad 0, 0x00209b0000000000
table:  .word 15
        .long ADDRESS(gdt)

        // The first 128 MiB, mapped to themselves in pages of 2 MiB that are marked as used.
        .org 0x1000
pages:  .quad ADDRESS(pages) + 0x1023
        .org 0x2000
        .quad ADDRESS(pages) + 0x2023
        .org 0x3000
        .set page, 0
        .rept 64
        .quad page << 21 | 0xe3
        .set page, page + 1
        .endr

        .org 0xfff0
        .code16
        ljmp $0xf000, $0
        .org 0x10000
